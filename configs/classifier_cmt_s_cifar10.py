# Fine-tunes CMT-S on CIFAR-10.
_base_ = "_base_/classifier_transfer.py"

model = dict(head=dict(num_classes=10))
data_preprocessor = dict(num_classes=10)

cifar = dict(type="cmt_dense.CifarDataset", data_root="data/cifar", size=10, download=True)
train_dataloader = dict(dataset=cifar)
val_dataloader = dict(dataset=cifar)
test_dataloader = val_dataloader
benchmark = dict(classes=10, first="airplane")  # on these classes, the recipe runs as published
