# launcher=inline runs one worker in the calling process, so that breakpoints and profilers reach the training code.
name: inline
workers: 1
gpus: auto # 0 for the CPU; otherwise the first visible GPU, if any
