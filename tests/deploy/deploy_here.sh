#!/usr/bin/env bash
# Runs the playbook against this machine, on a throwaway overlay of its root file system, and then
# runs each unit's own commands as its own user. systemd is not booted.
#   unshare --mount --pid --fork --kill-child deploy_here.sh EMPTY_FOLDER WHEEL ANSIBLE_PLAYBOOK
set -euo pipefail
scratch=$1 wheel=$2 playbook=$3
deploy=$(realpath "$(dirname "$0")/../../deploy")

if [ -z "${IN_OVERLAY:-}" ]; then
  mount -t tmpfs tmpfs "$scratch"
  mkdir "$scratch"/{upper,work,root}
  mount -t overlay overlay -o "lowerdir=/,upperdir=$scratch/upper,workdir=$scratch/work" "$scratch/root"
  mount -t proc proc "$scratch/root/proc"
  mount --rbind /dev "$scratch/root/dev"
  cp "$wheel" "$scratch/root/"
  IN_OVERLAY=1 exec chroot "$scratch/root" bash "$(realpath "$0")" / "/$(basename "$wheel")" "$playbook"
fi

cat >/inventory.ini <<INVENTORY
[broker]
here
[workers]
here edgepool_worker_options="--tag deployed --threads 1" edgepool_worker_environment="{'RUSTICL_ENABLE': 'panfrost'}"
[all:vars]
ansible_connection=local
ansible_become=false
ansible_python_interpreter=/usr/bin/python3
edgepool_broker_options=--port 0
INVENTORY
play() {
  PATH=/usr/sbin:/usr/bin "$playbook" -i /inventory.ini -e "edgepool_wheel=$wheel" --skip-tags start \
    "$@" "$deploy/playbook.yml" </dev/null
}

# Runs a unit's ExecStart with its user, its environment and its options.
start() {
  local unit=/etc/systemd/system/edgepool-$1.service user line
  user=$(sed -n 's/^User=//p' "$unit")
  line=$(sed -z 's/\\\n//g' "$unit" | sed -n 's/^ExecStart=//p')
  install -d -o "$user" "$2"
  # shellcheck disable=SC2046
  exec setpriv --reuid "$user" --regid "$user" --init-groups env -i PATH=/usr/bin \
    CREDENTIALS_DIRECTORY=/credentials $(sed -n 's/^Environment=//p' "$unit") \
    bash -c "set -a; . /etc/edgepool/$1.env; exec $line"
}

cd /
play --limit broker -e '{"edgepool_url": "redis://not-yet"}'
start broker /var/lib/edgepool-broker &
url=/var/lib/edgepool-broker/pool.url
until [ -s $url ]; do kill -0 $!; sleep 0.2; done

EDGEPOOL_URL=$(cat $url) play
echo ADDED_ON_THE_BOARD=1 >>/etc/edgepool/worker.env
echo "Again:"
EDGEPOOL_URL=$(cat $url) play
grep -x ADDED_ON_THE_BOARD=1 /etc/edgepool/worker.env
grep -x RUSTICL_ENABLE=panfrost /etc/edgepool/worker.env
/opt/edgepool/bin/python -c 'import av'
systemd-analyze verify /etc/systemd/system/edgepool-*.service

install -D -o edgepool -m 0400 /etc/edgepool/pool.url /credentials/pool.url
start worker /var/cache/edgepool &
until /opt/edgepool/bin/edgepool workers --pool $url | grep '^here .*neon.*deployed'; do
  kill -0 $!; sleep 1
done
kill -TERM $!
wait $!
echo "The worker drained."
