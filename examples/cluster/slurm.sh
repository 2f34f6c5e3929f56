#!/usr/bin/env bash
# One run on a Ray that lasts as long as a Slurm job. With hybrid's environment active:
#
#   sbatch examples/cluster/slurm.sh fold queries.fasta --db /data/uniref90.fasta --out runs/a
#
# The arguments are those of `hybrid run`. Three minutes before the time limit the run saves its state, and the job goes
# back into the queue to resume it, up to HYBRID_REQUEUES times (20) unless it has a --time-limit of its own. The
# search of one SAT formula is not saved, so set that to 0 for one. To have the run save and stop for good:
#
#   scancel --batch --signal=TERM JOB
#
#SBATCH --job-name=hybrid
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --gpus-per-node=1
#SBATCH --mem=64G
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

if [[ " $* " != *" --out"[\ =]* ]]; then
    echo "error: give --out, or a job that is requeued would start again in a new folder" >&2
    exit 2
fi

# A job that has been requeued must not start again, and --time-limit counts from each start.
requeues=${HYBRID_REQUEUES:-20} restarts=${SLURM_RESTART_COUNT:-0} words=()
for word; do
    if [[ $word == --time-limit* ]]; then requeues=0; fi
    if [ "$word" != --force ] || ((restarts == 0)); then words+=("$word"); fi
done

# Only the run gets the signal, so Ray is still there while it saves.
run='' signal=''
stop() {
    if [ -z "$signal" ] && [ -n "$run" ]; then kill -TERM "$run" 2> /dev/null || true; fi
    if [ "$signal" != TERM ]; then signal=$1; fi
}
trap 'stop TERM' TERM
trap 'stop USR1' USR1

# This script runs on the job's first node, which becomes the head. Other jobs may have a Ray there too.
head=$SLURMD_NODENAME
port=$((20000 + SLURM_JOB_ID % 10000))
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token

# Ray refuses to start with only the first of these, which Slurm sets. HIP counts within those GPUs.
if [ -n "${ROCR_VISIBLE_DEVICES:-}" ] && [ -z "${HIP_VISIBLE_DEVICES:-}" ]; then
    IFS=, read -ra cards <<< "$ROCR_VISIBLE_DEVICES"
    HIP_VISIBLE_DEVICES=$(seq -s, 0 $((${#cards[@]} - 1)))
    export HIP_VISIBLE_DEVICES
fi

step=(srun --overlap --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" --export=ALL)
# Ray would go by the whole node's memory, and not by the job's.
memory=$(python -c 'from hybrid.cluster import limits; print(limits.memory())')
node=(ray start --block --num-cpus="$SLURM_CPUS_PER_TASK" --min-worker-port=0 --max-worker-port=0 --disable-usage-stats
    --memory=$((memory * 7 / 10)) --object-store-memory=$((memory * 3 / 10)))

# Ray opens its folder to everybody, so on each node that lies inside one that is yours alone.
folder=${RAY_TMPDIR:-/tmp}/hy-$(python -c 'import secrets; print(secrets.token_hex(4))')
on_each_node() {
    "${step[@]}" --nodes="$SLURM_JOB_NUM_NODES" sh -c "$1" sh "$folder"
}
# `ray stop` would end other jobs' Rays too.
clean_up() {
    trap - EXIT
    kill $(jobs -p) 2> /dev/null || true
    wait
    on_each_node 'timeout 20 rm -rf "$1"' || true
}
trap clean_up EXIT
on_each_node 'mkdir -m 700 "$1" || test -O "$1"'

# Takes their number, and the process of the step that starts them.
wait_for_nodes() {
    python - "$head:$port" "$1" "$2" <<'PYTHON'
import logging, sys, time

import psutil, ray

deadline = time.monotonic() + 300
while time.monotonic() < deadline and psutil.pid_exists(int(sys.argv[3])):
    try:
        ray.init(sys.argv[1], ignore_reinit_error=True, logging_level=logging.ERROR)
        if sum(node["Alive"] for node in ray.nodes()) >= int(sys.argv[2]):
            sys.exit()
    except ConnectionError:
        pass
    time.sleep(1)
sys.exit("error: Ray has not started on every node")
PYTHON
}

"${step[@]}" --nodes=1 --ntasks=1 --nodelist="$head" "${node[@]}" --head --port="$port" \
    --include-dashboard=false --temp-dir="$folder/r" >&2 &
wait_for_nodes 1 $!
others=$((SLURM_JOB_NUM_NODES - 1))
if ((others > 0)); then
    "${step[@]}" --nodes="$others" --ntasks="$others" --exclude="$head" "${node[@]}" --address="$head:$port" >&2 &
    wait_for_nodes "$SLURM_JOB_NUM_NODES" $!
fi

code=130
if [ -z "$signal" ]; then
    hybrid run "${words[@]}" --address "$head:$port" &
    run=$!
    # A signal ends a `wait` early, hence the loop.
    while kill -0 "$run" 2> /dev/null; do
        wait "$run" || true
    done
    wait "$run" && code=0 || code=$?
fi
# 143 is that of a run that the signal reached as Python was starting.
if [ "$signal" = USR1 ] && ((code == 130 || code == 143)) && ((restarts < requeues)); then
    clean_up
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
