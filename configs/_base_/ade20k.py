_base_ = "mmseg::_base_/datasets/ade20k.py"

default_workers = 4  # on CUDA, raised to suit the machine unless you set num_workers
train_dataloader = dict(batch_size=2)  # 16 on eight devices
val_evaluator = dict(type="cmt_dense.IoUMetric")
test_evaluator = val_evaluator
benchmark = dict(classes=150, first="wall")  # on these classes, the recipe runs as published
