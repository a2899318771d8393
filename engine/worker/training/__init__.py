"""Training: micro-batches that tenants share, losses, optimizer steps and saves.

A request becomes a job (`job.py`), waits in its tenant's lane (`lanes.py`), and is cut into units (`units.py`). Units
of several tenants make up a micro-batch. A pass here is the forward and backward pass over one micro-batch: `passes.py`
finds memory for it, and `forward_backward.py` computes it. Commands without a pass, such as steps and saves, are in
`control.py`. `trainer.py` drives all of these.
"""
