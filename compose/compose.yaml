# Three control hosts and two nodes, on one machine. docs/deployment.md says how to use it.
name: dsec

x-dsec: &dsec
  image: ${DSEC_IMAGE:-dsec:local}
  # The name is a local one, and in a public registry it would be a stranger's.
  pull_policy: never

x-control: &control
  <<: *dsec
  command: >-
    dsec up --nodes 0 --listen 0.0.0.0 --peers control1,control2,control3
    --credential /credentials/control/credential --store /store
  user: dsec
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  stop_grace_period: 30s
  depends_on:
    keys: {condition: service_completed_successfully}

x-node: &node
  <<: *dsec
  command: with-cgroups dsec node join control1,control2,control3 /credentials/node/credential
  cgroup: private
  # This is as good as root on the machine. `privileged` would ask for more, and fails where the engine lacks any of it.
  cap_add: [DAC_READ_SEARCH, NET_ADMIN, SYS_ADMIN, SYS_NICE, SYS_PTRACE]
  security_opt: ["apparmor=unconfined", "label=disable", "seccomp=unconfined", "systempaths=unconfined"]
  device_cgroup_rules:
    - b 7:* rwm # loop devices
    - b 259:* rwm # their partitions
    - c 10:237 rwm # loop-control
    - c 10:229 rwm # fuse
    - c 10:200 rwm # tun
    - c 10:232 rwm # kvm
  restart: unless-stopped
  stop_grace_period: 5m
  depends_on:
    control1: {condition: service_healthy}
    control2: {condition: service_healthy}
    control3: {condition: service_healthy}

services:
  # Makes the cluster's keys at the first start, and the two credentials from them.
  keys:
    <<: *dsec
    build:
      context: ..
      dockerfile: compose/Dockerfile
      args: [BASE, EXTRA_PACKAGES]
    command:
      - sh
      - -ec
      - |
        for_role() { dsec node credential $$2 >/credentials/$$1/new; mv /credentials/$$1/new /credentials/$$1/credential; }
        for_role control --control
        for_role node
    user: dsec
    network_mode: none
    healthcheck: {disable: true}
    volumes:
      - keys:/var/lib/dsec
      - control-credential:/credentials/control
      - node-credential:/credentials/node

  control1:
    <<: *control
    hostname: control1
    ports: ["127.0.0.1:4222:4222", "127.0.0.1:8422:8422"]
    volumes: ["control1:/var/lib/dsec", "control-credential:/credentials/control:ro"]
  control2:
    <<: *control
    hostname: control2
    ports: ["127.0.0.1:4223:4222", "127.0.0.1:8423:8422"]
    volumes: ["control2:/var/lib/dsec", "control-credential:/credentials/control:ro"]
  control3:
    <<: *control
    hostname: control3
    ports: ["127.0.0.1:4224:4222", "127.0.0.1:8424:8422"]
    volumes: ["control3:/var/lib/dsec", "control-credential:/credentials/control:ro"]

  # A node adds loop devices, and a container's own /dev would not show them.
  node1:
    <<: *node
    hostname: node1
    volumes: ["node1:/var/lib/dsec", "node-credential:/credentials/node:ro", "store:/store", "/dev:/dev"]
  node2:
    <<: *node
    hostname: node2
    volumes: ["node2:/var/lib/dsec", "node-credential:/credentials/node:ro", "store:/store", "/dev:/dev"]

volumes:
  keys:
  control-credential:
  node-credential:
  control1:
  control2:
  control3:
  node1:
  node2:
  store:
