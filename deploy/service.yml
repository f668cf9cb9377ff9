# Installs the wheel and one service, which `edgepool_role` names.
- name: Find the newest wheel
  ansible.builtin.set_fact:
    edgepool_wheel_path: >-
      {{ edgepool_wheel | default(query('fileglob', playbook_dir ~ '/../dist/edgepool-*.whl') | sort | last) }}

- name: Install system packages
  ansible.builtin.apt:
    name: "{{ ['python3-venv', 'python3-packaging'] + edgepool_packages }}"
    cache_valid_time: 86400
    install_recommends: false
  tags: [system]

- name: Make the service's user
  ansible.builtin.user:
    name: "{{ edgepool_user }}"
    system: true
    create_home: false
    shell: /usr/sbin/nologin
  tags: [system]

- name: Make the folders
  ansible.builtin.file:
    path: "{{ item }}"
    state: directory
    mode: "0755"
  loop: [/opt/edgepool, /etc/edgepool]

- name: Copy the wheel
  ansible.builtin.copy:
    src: "{{ edgepool_wheel_path }}"
    dest: /opt/edgepool/
    mode: "0644"
  register: edgepool_copied

- name: Look up the wheel that the service last started on
  ansible.builtin.stat:
    path: /opt/edgepool/{{ edgepool_role }}-{{ edgepool_copied.checksum }}
  register: edgepool_installed

- name: Replace the program
  when: not edgepool_installed.stat.exists
  block:
    - name: Look for the service
      ansible.builtin.stat:
        path: /etc/systemd/system/edgepool-{{ edgepool_role }}.service
      register: edgepool_old_unit

    - name: Stop the service, which drains a worker
      ansible.builtin.systemd_service:
        name: edgepool-{{ edgepool_role }}
        state: stopped
      when: edgepool_old_unit.stat.exists
      tags: [start]

    # Workers decode video and sound with the `video` extra.
    # The second pass replaces a build that has the same version number.
    - name: Install the wheel
      ansible.builtin.pip:
        name: /opt/edgepool/{{ edgepool_wheel_path | basename }}[video]
        virtualenv: /opt/edgepool
        virtualenv_command: python3 -m venv
        extra_args: "{{ item }}"
        umask: "0022"
      loop: [--no-cache-dir, --force-reinstall --no-deps]

    - name: Find the marks of earlier wheels
      ansible.builtin.find:
        paths: /opt/edgepool
        patterns: "{{ edgepool_role }}-*"
      register: edgepool_marks

    - name: Remove them
      ansible.builtin.file:
        path: "{{ item }}"
        state: absent
      loop: "{{ edgepool_marks.files | map(attribute='path') }}"

    - name: Mark this wheel as installed
      ansible.builtin.file:
        path: /opt/edgepool/{{ edgepool_role }}-{{ edgepool_copied.checksum }}
        state: touch
        mode: "0644"

- name: Write the pool's URL
  ansible.builtin.copy:
    content: "{{ edgepool_url }}"
    dest: /etc/edgepool/pool.url
    mode: "0600"
  when: edgepool_role == 'worker'
  register: edgepool_url_written
  no_log: true

# Line by line, so that variables which were added on the board, such as RUSTICL_ENABLE, stay.
- name: Write the service's options
  ansible.builtin.lineinfile:
    path: /etc/edgepool/{{ edgepool_role }}.env
    regexp: ^{{ item.key | regex_escape }}=
    line: "{{ item.key }}={{ item.value | string | quote }}"
    create: true
    mode: "0644"
  loop: "{{ edgepool_settings | combine(edgepool_environment | default({})) | dict2items }}"
  loop_control:
    label: "{{ item.key }}"
  register: edgepool_options_written

- name: Install the unit
  ansible.builtin.copy:
    src: edgepool-{{ edgepool_role }}.service
    dest: /etc/systemd/system/
    mode: "0644"
  register: edgepool_unit_written

- name: Start the service
  ansible.builtin.systemd_service:
    name: edgepool-{{ edgepool_role }}
    enabled: true
    daemon_reload: true
    state: >-
      {{ 'restarted' if [edgepool_url_written, edgepool_options_written, edgepool_unit_written] | select('changed') | list
         else 'started' }}
  tags: [start]
