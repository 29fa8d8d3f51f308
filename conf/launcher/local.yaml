# Worker processes on this machine. To train in the calling process instead, as under a debugger, use launcher=inline.
name: local
workers: auto # one per core, or a few per GPU
gpus: auto # how many of the visible GPUs to use
