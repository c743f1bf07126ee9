"""Which models live on which shared GPUs. `hosting` is the part of `step` that decides it.

- `usage`: how much of the time a model has a request open, and what of that outlives the process.
- `demand`: the GPU memory and time that this demand asks for.
- `homes`: whether it should be on a host, on replicas of its own, or nowhere.
- `crowding`: how many of its requests its neighbours would make late.
- `misses`: what is done when more of them turn out late than that.
- `packing`: the fewest and cheapest hosts on which that stays within every model's SLO.
- `groups`: all that, for all the models of one group.
"""
