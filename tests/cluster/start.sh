#!/usr/bin/env bash
# A real Slurm cluster on this machine: `start.sh head FOLDER SHARED...`, inside new namespaces. FOLDER gets its files.
# The head and two nodes each have their own name, address, processes, /tmp and /dev/shm. Nothing outside can reach them.
set -euo pipefail
role=$1 folder=$2
shift 2
hostname "$role"
ip link set lo up
mount -t tmpfs tmpfs /dev/shm

if [ "$role" != head ]; then
  mount --rbind /tmp /mnt
  mount -t tmpfs tmpfs /tmp
  for shared in "$folder" "$@"; do
    if [[ $shared == /tmp/* ]]; then
      mkdir -p "$shared"
      mount --bind "/mnt${shared#/tmp}" "$shared"
    fi
  done
  umount -l /mnt
  touch "$folder/$role.made"
  until ip link set dev eth0 up 2>/dev/null; do sleep 0.05; done
  ip address add "10.77.0.1${role#node}/24" dev eth0
  /usr/sbin/sshd -f "$folder/sshd_config"
  /usr/sbin/slurmd -D &
  wait
  exit
fi

cd "$folder"
mount -t tmpfs tmpfs /run
mkdir -p /run/munge /run/sshd state
printf '127.0.0.1 localhost\n10.77.0.1 head\n10.77.0.11 node1\n10.77.0.12 node2\n' >hosts
mount --bind hosts /etc/hosts
ssh-keygen -q -t ed25519 -N '' -f key
printf '%s\n' "HostKey $folder/key" "AuthorizedKeysFile $folder/key.pub" "StrictModes no" "PidFile none" >sshd_config
printf '%s\n' "IdentityFile $folder/key" "StrictHostKeyChecking no" "UserKnownHostsFile /dev/null" "LogLevel error" >ssh_config
mount --bind ssh_config /etc/ssh/ssh_config
cat >slurm.conf <<EOF
ClusterName=test
SlurmctldHost=head
SlurmUser=root
StateSaveLocation=$folder/state
SlurmdSpoolDir=/tmp/slurmd
SlurmdPidFile=/tmp/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,sched_min_interval=0
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=node[1-2] CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
EOF
head -c 1024 /dev/urandom >munge.key
chmod 600 munge.key
/usr/sbin/munged --force --key-file="$folder/munge.key" --log-file=/run/munge/log --seed-file=/run/munge/seed

ip link add name cluster type bridge
ip address add 10.77.0.1/24 dev cluster
ip link set dev cluster up
/usr/sbin/slurmctld -D &
for node in node1 node2; do
  unshare --mount --uts --net --pid --fork --mount-proc bash "$0" "$node" "$folder" "$@" &
  until [ -e "$node.made" ]; do sleep 0.05; done
  ip link add name "$node" type veth peer name eth0 netns $!
  ip link set dev "$node" master cluster up
done
until [ "$(sinfo --noheader --states=idle --format=%D)" = 2 ]; do sleep 0.1; done
touch ready
wait
