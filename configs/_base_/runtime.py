_base_ = "mmdet::_base_/default_runtime.py"

default_hooks = dict(
    logger=dict(type="cmt_dense.ProgressHook"),
    # The stock scripts delete before they save, so keeping one would leave a moment with none.
    checkpoint=dict(max_keep_ckpts=2),
)
