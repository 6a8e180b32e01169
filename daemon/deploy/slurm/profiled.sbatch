#!/usr/bin/env bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
# Profiles one job with a daemon of the user's own on each node: no root and no administrator.
#   sbatch profiled.sbatch torchrun ... train.py
# The working folder must be shared between the nodes. See docs/guide/cluster.md.
#
# The job runs, and its exit code is the script's, whatever fails in opprofd. So there is no `set -e`.

# Runs on a node beside the job, whose PID it is given, and ends with it.
profile() {
  local job=$1 folder=$2 port=$3 state=/tmp/opprofd-$SLURM_JOB_ID
  local token=(--token-file "$folder/control.token")
  # `timeout 0` sets no limit. It passes on our TERM, and kills what has not ended 5 s after that.
  if ((${SLURM_LOCALID:-0} == 0)); then
    timeout -k 5 0 opprofd serve --listen "unix:$state.socket" --listen "0.0.0.0:$port" --state-dir "$state" \
      "${token[@]}" --tls-cert "$folder/server.crt" --tls-key "$folder/server.key" &
  fi
  # shellcheck disable=SC2016
  timeout -k 5 0 bash -c '
    for _ in {1..30}; do
      why=$("$@" 2>&1) && exit
      sleep 1
    done
    echo "$why" >&2
  ' attach opprofd attach "$job" --background --address "unix:$state.socket" "${token[@]}" &
  # It sleeps first, since a `timeout` that is killed as it starts can leave its command behind.
  while sleep 1 && grep -qs '^State:.[^Z]' "/proc/$job/status"; do :; done
  # shellcheck disable=SC2046
  kill $(jobs -p) 2>/dev/null
}

# A requeued job keeps its id but may get other nodes, so each run has credentials of its own.
folder=$PWD/opprofd-$SLURM_JOB_ID
for ((run = 2; ; run++)); do
  [[ -e $folder ]] || break
  folder=$PWD/opprofd-$SLURM_JOB_ID.$run
done
port=$((20000 + SLURM_JOB_ID % 10000))

# Messages come from subshells, since a reader that has gone kills the writer.
if ! timeout -k 5 "${OPPROFD_START_TIMEOUT:-60}" \
  opprofd credentials "$folder" --host "$SLURM_JOB_NODELIST" </dev/null >/dev/null; then
  (echo "opprofd: no credentials could be made in $folder, so the job runs without it" >&2)
  exec srun "$@"
fi
(echo "to watch: opprofd top --address $SLURM_JOB_NODELIST:$port" \
  "--tls-ca $folder/ca.crt --token-file $folder/control.token")

# Each task becomes the job, which so has its own stdin, signals and exit code, and no child of ours.
# shellcheck disable=SC2016
exec srun bash -c "$(declare -f profile)"'
  (profile $$ "$1" "$2" </dev/null >/dev/null &)
  shift 2
  exec -- "$@"
' task "$folder" "$port" "$@"
