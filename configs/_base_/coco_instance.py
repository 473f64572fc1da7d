_base_ = "mmdet::_base_/datasets/coco_instance.py"

default_workers = 2  # on CUDA, raised to suit the machine unless you set num_workers
train_dataloader = dict(dataset=dict(type="cmt_dense.CocoDataset"))
val_dataloader = dict(dataset=dict(type="cmt_dense.CocoDataset"))
test_dataloader = val_dataloader

val_evaluator = dict(
    _delete_=True,
    type="cmt_dense.CocoMetric",
    ann_file="data/coco/annotations/instances_val2017.json",
    metric=["bbox", "segm"],
)
test_evaluator = val_evaluator
