# Fine-tunes CMT-S on CIFAR-100.
_base_ = "classifier_cmt_s_cifar10.py"

model = dict(head=dict(num_classes=100))
data_preprocessor = dict(num_classes=100)

train_dataloader = dict(dataset=dict(size=100))
val_dataloader = dict(dataset=dict(size=100))
test_dataloader = val_dataloader
benchmark = dict(classes=100, first="apple")  # on these classes, the recipe runs as published
