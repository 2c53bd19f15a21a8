# Frontier, at OLCF. Untried there.
# From the Frontier user guide, "PyTorch on Frontier" and "Containers on Frontier" in
# github.com/olcf/olcf-user-docs.
gpus-per-node: 8
gpu: mi250x
partition: batch
needs-account: true
offline: true
limits:
  - batch 91 2:00:00
  - batch 183 6:00:00
  - batch 9472 12:00:00
  - extended 64 24:00:00
srun:
  - --nodes={nodes}
  - --ntasks={tasks}
  - --cpus-per-task=7
  - --gpus-per-task=1
  - --gpu-bind=closest
node-srun:
  - --ntasks={nodes}
  - --ntasks-per-node=1
  - --cpus-per-task={gpus*7}
  - --gpus-per-task={gpus}
setup: |
  module load PrgEnv-gnu/8.7.0 cpe/26.03 rocm/7.1.1 craype-accel-amd-gfx90a
  export LD_LIBRARY_PATH=$CRAY_LD_LIBRARY_PATH:$LD_LIBRARY_PATH
# These modules mount the host's ROCm libraries, in place of `--rocm`.
container-setup: |
  module load olcf-container-tools
  module load apptainer-enable-gpu
container-command: apptainer exec
