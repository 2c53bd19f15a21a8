# Any Slurm cluster that hands out GPUs as a generic resource. Copy this file to describe your own.
sbatch:
  - --gres=gpu:{gpus}
  - --ntasks-per-node={gpus}
  - --cpus-per-task=4
  - --mem=0
srun:
  - --ntasks={tasks}
  - --cpus-per-task=4
  - --gpus-per-task=1
  # `closest` and `single:1` choose by a task's cores, and so can give two tasks the same GPU.
  - --gpu-bind=per_task:1
# With -tp, each node has one task, which gets all of the job's GPUs there.
node-srun:
  - --ntasks={nodes}
  - --ntasks-per-node=1
  - --cpus-per-task={gpus*4}
  - --gpus-per-task={gpus}
