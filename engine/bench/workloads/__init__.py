"""Each workload takes the rig and yields figures. Functions that take a `TargetServer` run in a client process."""
