#!/usr/bin/env bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
# Profiles one job with a daemon of the user's own on each node: no root and no administrator.
#   sbatch profiled.sbatch torchrun ... train.py
# The working folder must be shared between the nodes. See docs/deployment.md.
set -euo pipefail

folder=$PWD/opprofd-$SLURM_JOB_ID
port=$((20000 + SLURM_JOB_ID % 10000))
opprofd credentials "$folder" --host "$SLURM_JOB_NODELIST" >/dev/null
client=(--address "$SLURM_JOB_NODELIST:$port" --tls-ca "$folder/ca.crt" --token-file "$folder/control.token")
echo "to watch: opprofd top ${client[*]}"

# Each task starts the job, and beside it a daemon that profiles it and ends with it.
# shellcheck disable=SC2016
srun bash -c '
  folder=$1 port=$2
  shift 2
  opprofd serve --listen "unix:/tmp/opprofd-$SLURM_JOB_ID.socket" --listen "0.0.0.0:$port" \
    --state-dir "/tmp/opprofd-$SLURM_JOB_ID" --token-file "$folder/control.token" \
    --tls-cert "$folder/server.crt" --tls-key "$folder/server.key" &
  daemon=$!
  "$@" &
  job=$!
  for _ in $(seq 30); do
    opprofd attach $job --background --address "unix:/tmp/opprofd-$SLURM_JOB_ID.socket" \
      --token-file "$folder/control.token" 2>/dev/null && break
    kill -0 $job 2>/dev/null || break
    sleep 1
  done
  wait $job
  code=$?
  kill $daemon
  wait $daemon
  exit $code
' node "$folder" "$port" "$@"
