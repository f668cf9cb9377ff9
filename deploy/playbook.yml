# Installs or upgrades edgepool from a wheel: the broker first, then the workers one at a time.
#
#   uv build --wheel
#   ansible-playbook -i inventory.yml deploy/playbook.yml
#
# With no `broker` group, give the URL of a broker elsewhere in EDGEPOOL_URL.
- name: Set up the broker
  hosts: broker
  become: true
  vars:
    edgepool_role: broker
    edgepool_user: edgepool-broker
    edgepool_packages: [redis-server]
    edgepool_settings:
      EDGEPOOL_BROKER_OPTIONS: "{{ edgepool_broker_options | default('--lan') }}"
  tasks:
    - name: Install and start it
      ansible.builtin.import_tasks: service.yml

    - name: Wait for the pool's URL
      ansible.builtin.wait_for:
        path: /var/lib/edgepool-broker/pool.url
      tags: [start]

    - name: Read the pool's URL
      ansible.builtin.slurp:
        src: /var/lib/edgepool-broker/pool.url
      register: edgepool_url_file
      no_log: true
      tags: [start]

- name: Set up the workers
  hosts: workers
  become: true
  serial: 1
  vars:
    edgepool_role: worker
    edgepool_user: edgepool
    edgepool_packages: [ocl-icd-libopencl1]
    edgepool_settings:
      EDGEPOOL_WORKER_NAME: "{{ inventory_hostname }}"
      EDGEPOOL_WORKER_OPTIONS: "{{ edgepool_worker_options | default('') }}"
      EDGEPOOL_WARM_MODELS: "{{ edgepool_warm_models | default('') }}"
    edgepool_environment: "{{ edgepool_worker_environment | default({}) }}"
    edgepool_read_url: "{{ hostvars[groups.broker[0]].edgepool_url_file.content | default('') if groups.broker | default([]) else '' }}"
    edgepool_url: "{{ edgepool_read_url | b64decode or lookup('env', 'EDGEPOOL_URL') }}"
  tasks:
    - name: Check that the pool's URL is known
      ansible.builtin.assert:
        that: edgepool_url | length > 0
        fail_msg: Put a host in the group `broker` and run on it too, or set EDGEPOOL_URL.
        quiet: true

    - name: Make the groups that reach a GPU
      ansible.builtin.group:
        name: "{{ item }}"
        system: true
      loop: [video, render]
      tags: [system]

    - name: Install and start it
      ansible.builtin.import_tasks: service.yml

    # A board that does not come back stops the upgrade before it reaches the next.
    - name: Wait until the worker is in the pool
      ansible.builtin.command: /opt/edgepool/bin/edgepool workers --json --pool /etc/edgepool/pool.url
      register: edgepool_fleet
      until: edgepool_fleet.rc == 0 and inventory_hostname in edgepool_fleet.stdout | from_json | map(attribute='name')
      retries: 120
      delay: 5
      changed_when: false
      tags: [start]
