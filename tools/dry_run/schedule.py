"""What each step of a dry run is for."""

WARM_STEP = 1  # all that is compiled after it counts as a recompile
EAGER_STEP = 3  # its arithmetic is counted
PLAIN_STEP = 12  # its launches and host syncs are counted; DDP times the first ten, with syncs

# A step's logging, validation and save come after its optimizer, so they fall in the next one.
SETTINGS = [
    f"run.log_steps={PLAIN_STEP + 1}",
    f"run.validation_steps={PLAIN_STEP + 1}",
    f"ckpt.save_ckpt_steps={PLAIN_STEP + 1}",
    f"run.max_train_steps={PLAIN_STEP + 2}",
    "data.num_workers=1",
]
