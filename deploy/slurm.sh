#!/usr/bin/env bash
# Starts Ray on the job's nodes, and runs a Keras script on all of them:
#
#     sbatch deploy/slurm.sh train.py --your-flag
#
# Every node needs the same Python environment, active when you submit, and a home folder that all share.
# Not tested: the test suite has no Slurm, and checks only this file's syntax.
#SBATCH --job-name=autodist-ray
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
set -euo pipefail

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
head=$(getent ahostsv4 "${nodes[0]}" | awk 'NR == 1 { print $1 }')
# Jobs that share a node get different ports.
port=$((20000 + SLURM_JOB_ID % 10000))
on_node=(srun --nodes=1 --ntasks=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" --overlap)
options=(--num-cpus="$SLURM_CPUS_PER_TASK" --block)

# Only holders of this token can join. Older versions of Ray have none.
ray get-auth-token --generate > /dev/null || true
"${on_node[@]}" --nodelist="${nodes[0]}" ray start --head --node-ip-address="$head" --port="$port" \
    --include-dashboard=false "${options[@]}" &
timeout 120 bash -c "until ray health-check --address $head:$port 2> /dev/null; do sleep 2; done"
for node in "${nodes[@]:1}"; do
    "${on_node[@]}" --nodelist="$node" ray start --address="$head:$port" "${options[@]}" &
done

# It waits for the nodes to join. Slurm ends Ray with the job.
autodist-ray run --address "$head:$port" --num-hosts "$SLURM_JOB_NUM_NODES" --timeout 300 --strict "$@"
