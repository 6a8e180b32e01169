#!/usr/bin/env bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
# Profiles one job with a daemon of the user's own on each node: no root and no administrator.
#   sbatch profiled.sbatch torchrun ... train.py
# It needs Slurm 22.05 or later, and a working folder that the nodes share. See docs/guide/deploy.md.
#
# The job runs, and its exit code is the script's, whatever fails in opprofd. So there is no `set -e`.

# From a subshell, since a reader that has gone kills the writer.
say() { (echo "opprofd: $*" >&2); }

stop() {
  kill "$1" || return
  for _ in {1..100}; do
    sleep 0.1
    kill -0 "$1" || return
  done
  kill -KILL "$1"
} &>/dev/null

# A node's daemon, until stdin closes.
serve() {
  trap '' USR1 USR2 # these are for the job, and Slurm sends them to every step
  trap : TERM
  local folder=$1 port=$2 state
  state=$(mktemp -d --tmpdir opprofd-XXXXXX) || return 0
  exec {errors}> >(exec grep --line-buffered -v '^{"audit"' >&2)
  opprofd serve --listen "0.0.0.0:$port" --state-dir "$state" --history-size 200MB \
    --host-name "${SLURMD_NODENAME:-$HOSTNAME}" --rules "$folder/rules.json" \
    --token-file "$folder/control.token" --tls-cert "$folder/server.crt" --tls-key "$folder/server.key" \
    </dev/null 2>&"$errors" &
  local daemon=$!
  (read -r; stop "$daemon") <&0 &>/dev/null &
  wait "$daemon" || wait "$daemon" # the first may be cut short by TERM
  kill $! 2>/dev/null
  rm -rf "$state"
  echo ended
}

# Records the job until stdin closes. The daemons are a step of their own, which outlasts every task of the job.
record() {
  trap '' USR1 USR2
  trap : TERM
  local nodes=$SLURM_JOB_NUM_NODES up=0
  # So that a daemon sees all of the job's GPUs, and is not bound to one rank's cores.
  unset SLURM_{CPUS,GPUS,TRES}_PER_TASK SRUN_CPUS_PER_TASK SLURM_NTASKS_PER_GPU SLURM_CPU_BIND
  exec {daemons}< <(srun --overlap --whole --job-name=opprofd --mpi=none --kill-on-bad-exit=0 \
    --wait=0 --nodes="$nodes" --ntasks="$nodes" --ntasks-per-node=1 \
    bash -c "$(declare -f stop serve)"'; serve "$@"' opprofd "$folder" "$port")
  for ((heard = 0; heard < nodes; heard++)); do
    read -r -t "$patience" -u "$daemons" line || break
    [[ $line == *listening* ]] && ((++up))
  done
  ((up == nodes)) || say "the daemon has started on $up of $nodes nodes"
  ((up)) || return
  exec {errors}> >(exec grep --line-buffered -v -e 'the daemon at .* has stopped$' -e '^saved ' >&2)
  opprofd top "${reach[@]}" -o "$recording" </dev/null 2>&"$errors" &
  while read -r -u "$daemons"; do :; done
  stop $!
}

id=$SLURM_JOB_ID
patience=${OPPROFD_START_TIMEOUT:-60}
port=$((20000 + SLURM_JOB_ID % 10000))
# A job that an array's task has submitted inherits its variables, so Slurm is asked.
if [[ $SLURM_ARRAY_JOB_ID ]]; then
  id=$(timeout 10 squeue --noheader --jobs="$id" --format='%A %i' </dev/null | sed -n "s/^$id //p")
  id=${id:-${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
fi
beside=$PWD
[[ -f /proc/$$/fd/1 ]] && beside=$(dirname "$(readlink "/proc/$$/fd/1")")

# A requeued job keeps its id but may get other nodes, so each run has credentials and a recording of its own.
name=opprofd-$id
for ((run = 2; ; run++)); do
  [[ -e $PWD/$name || -e $beside/$name.opprof ]] || break
  name=opprofd-$id.$run
done
folder=$PWD/$name recording=$beside/$name.opprof
reach=(--address "$SLURM_JOB_NODELIST:$port" --tls-ca "$folder/ca.crt" --token-file "$folder/control.token")

rules='{"rules": [{"name": "job", "user": '$UID', "labels": {"slurm_job": "'$id'"}}]}'
if ! timeout -k 5 "$patience" opprofd credentials "$folder" --host "$SLURM_JOB_NODELIST" </dev/null >/dev/null ||
  ! (echo "$rules" >"$folder/rules.json"); then
  say "no credentials could be made in $folder, so the job runs without it"
  exec srun "$@"
fi
(echo "to watch: opprofd top$(printf ' %s %q' "${reach[@]}")")
exec {recorder}> >(record >/dev/null)
recorder_pid=$!

# The job's step is as it would be without us: with our stdin, no signal ignored, and each one passed on.
(
  trap - INT QUIT
  exec srun "$@"
) <&0 {recorder}>&- &
step=$!
for signal in HUP INT QUIT TERM USR1 USR2; do
  # shellcheck disable=SC2064
  trap "interrupted=1; kill -$signal $step 2>/dev/null" "$signal"
done
for ((interrupted = 1; interrupted; )); do
  interrupted=0
  wait "$step"
  code=$?
done

exec {recorder}>&-
timeout 25 tail --pid="$recorder_pid" --sleep-interval=0.1 -f /dev/null
rm -rf "$folder"
if [[ -e $recording ]]; then
  say "to read the profile: opprofd report ${recording@Q}"
else
  say "nothing was recorded"
fi
exit "$code"
