"""The top-level API: one function for each command, exported by `gswap_core`.

Each function takes paths and keyword-only options, opens the shot and runs its jobs. The jobs are imported inside the
functions, so that the command line can read the signatures without loading torch.
"""
