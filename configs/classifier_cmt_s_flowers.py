# Oxford's 102 flowers. With --data, it fine-tunes on any folder of classes.
_base_ = "_base_/classifier_transfer.py"

model = dict(head=dict(num_classes=102))
data_preprocessor = dict(num_classes=102)

train_dataloader = dict(dataset=dict(data_root="data/flowers102"))
val_dataloader = dict(dataset=dict(data_root="data/flowers102"))
test_dataloader = val_dataloader
benchmark = dict(classes=102, first="1")  # on these classes, the recipe runs as published
