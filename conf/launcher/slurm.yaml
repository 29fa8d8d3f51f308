# Workers as a Slurm job array. The nodes must see store.dir and this Python at the same paths.
name: slurm
workers: 4 # jobs in the array
gpus: 0 # per job
cpus: 1 # per job; a job trains one trial per core, as far as its GPU memory allows
partition: null
account: null
time: 240 # the time limit in minutes; a job that reaches it is requeued
memory: null # per job, such as 8G
setup: [] # shell commands to run first, such as "module load cuda"
options: {} # any other sbatch option: launcher.options.qos=high
