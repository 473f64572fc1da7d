# tools/write_model_index.py writes this file.
Collections:
- Name: CMT
  Paper:
    Title: 'CMT: Convolutional Neural Networks Meet Vision Transformers'
    URL: https://arxiv.org/abs/2107.06263
- Name: Starting weights
Models:
- Name: classifier_cmt_b_imagenet
  In Collection: CMT
  Config: configs/classifier_cmt_b_imagenet.py
  Metadata:
    Purpose: The paper's classifier on CMT-B, for ImageNet, from scratch
    Parameters: 45715076
    FLOPs: 9321318400
    Image Size: 256x256
- Name: classifier_cmt_micro
  In Collection: CMT
  Config: configs/classifier_cmt_micro.py
  Metadata:
    Purpose: Learns classes from the shipped detector's backbone
    Parameters: 3023795
    FLOPs: 21682176
    Image Size: 64x64
- Name: classifier_cmt_s_cifar10
  In Collection: CMT
  Config: configs/classifier_cmt_s_cifar10.py
  Metadata:
    Purpose: Fine-tunes CMT-S on CIFAR-10
    Parameters: 24987970
    FLOPs: 4032357648
    Image Size: 224x224
- Name: classifier_cmt_s_cifar100
  In Collection: CMT
  Config: configs/classifier_cmt_s_cifar100.py
  Metadata:
    Purpose: Fine-tunes CMT-S on CIFAR-100
    Parameters: 25103260
    FLOPs: 4032472848
    Image Size: 224x224
- Name: classifier_cmt_s_flowers
  In Collection: CMT
  Config: configs/classifier_cmt_s_flowers.py
  Metadata:
    Purpose: Oxford's 102 flowers. With --data, it fine-tunes on any folder of classes
    Parameters: 25105822
    FLOPs: 4032475408
    Image Size: 224x224
- Name: classifier_cmt_s_imagenet
  In Collection: CMT
  Config: configs/classifier_cmt_s_imagenet.py
  Metadata:
    Purpose: The paper's classifier on CMT-S, for ImageNet, from scratch
    Parameters: 26256160
    FLOPs: 4033624848
    Image Size: 224x224
- Name: classifier_cmt_ti_imagenet
  In Collection: CMT
  Config: configs/classifier_cmt_ti_imagenet.py
  Metadata:
    Purpose: The paper's classifier on CMT-Ti, for ImageNet, from scratch
    Parameters: 9492426
    FLOPs: 639154600
    Image Size: 160x160
- Name: classifier_cmt_ti_small
  In Collection: CMT
  Config: configs/classifier_cmt_ti_small.py
  Metadata:
    Purpose: Learns classes from a few thousand images, from scratch, on a CPU
    Parameters: 9492426
    FLOPs: 100462432
    Image Size: 64x64
- Name: classifier_cmt_xs_imagenet
  In Collection: CMT
  Config: configs/classifier_cmt_xs_imagenet.py
  Metadata:
    Purpose: The paper's classifier on CMT-XS, for ImageNet, from scratch
    Parameters: 15247208
    FLOPs: 1547619968
    Image Size: 192x192
- Name: dilated_cmt_s_ade20k
  In Collection: CMT
  Config: configs/dilated_cmt_s_ade20k.py
  Metadata:
    Purpose: Our dilated head on CMT-S, for ADE20K
    Parameters: 28773220
    FLOPs: 40370044928
    Image Size: 512x512
- Name: dilated_cmt_ti_small
  In Collection: CMT
  Config: configs/dilated_cmt_ti_small.py
  Metadata:
    Purpose: Learns to label pixels from a few hundred images, from scratch, on a CPU
    Parameters: 7881560
    FLOPs: 1366334592
    Image Size: 256x192
- Name: dilated_r18_small
  In Collection: CMT
  Config: configs/dilated_r18_small.py
  Metadata:
    Purpose: The small recipe on ResNet-18, for comparison
    Parameters: 11334486
    FLOPs: 1907933184
    Image Size: 256x192
- Name: dilated_transposed_cmt_s_ade20k
  In Collection: CMT
  Config: configs/dilated_transposed_cmt_s_ade20k.py
  Metadata:
    Purpose: Dilated context, and then learned upsampling, on CMT-S, for ADE20K
    Parameters: 30542692
    FLOPs: 46489534464
    Image Size: 512x512
- Name: dilated_transposed_cmt_s_cityscapes
  In Collection: CMT
  Config: configs/dilated_transposed_cmt_s_cityscapes.py
  Metadata:
    Purpose: Dilated context, and then learned upsampling, on CMT-S, for Cityscapes
    Parameters: 30470475
    FLOPs: 921331040256
    Image Size: 2048x1024
- Name: fpn_cmt_s_ade20k
  In Collection: CMT
  Config: configs/fpn_cmt_s_ade20k.py
  Metadata:
    Purpose: Semantic FPN on CMT-S, for ADE20K
    Parameters: 28566222
    FLOPs: 46170767360
    Image Size: 512x512
- Name: fpn_cmt_ti_small
  In Collection: CMT
  Config: configs/fpn_cmt_ti_small.py
  Metadata:
    Purpose: The small recipe under mmseg's Semantic FPN, for comparison
    Parameters: 8006168
    FLOPs: 1479801984
    Image Size: 256x192
- Name: light_det_cmt_micro
  In Collection: CMT
  Config: configs/light_det_cmt_micro.py
  Metadata:
    Purpose: Fine-tunes the shipped detector on your boxes
    Parameters: 1598303
    FLOPs: 605042688
    Image Size: 352x256
- Name: light_det_cmt_n_small
  In Collection: CMT
  Config: configs/light_det_cmt_n_small.py
  Metadata:
    Purpose: Learns boxes from a few hundred images, from scratch, on a CPU
    Parameters: 856716
    FLOPs: 404850688
    Image Size: 352x256
- Name: light_ins_cmt_micro
  In Collection: CMT
  Config: configs/light_ins_cmt_micro.py
  Metadata:
    Purpose: Fine-tunes the shipped detector on your instance masks, under a new mask head
    Parameters: 1639424
    FLOPs: 1410367488
    Image Size: 352x256
- Name: light_ins_cmt_n_small
  In Collection: CMT
  Config: configs/light_ins_cmt_n_small.py
  Metadata:
    Purpose: Learns instance masks from a few hundred images, from scratch, on a CPU
    Parameters: 897837
    FLOPs: 1210175488
    Image Size: 352x256
- Name: light_seg_cmt_micro
  In Collection: CMT
  Config: configs/light_seg_cmt_micro.py
  Metadata:
    Purpose: Learns to label pixels from the shipped detector's backbone and neck
    Parameters: 1577121
    FLOPs: 738865152
    Image Size: 384x288
- Name: light_seg_cmt_n_small
  In Collection: CMT
  Config: configs/light_seg_cmt_n_small.py
  Metadata:
    Purpose: Learns to label pixels from a few hundred images, from scratch, on a CPU
    Parameters: 818574
    FLOPs: 454616064
    Image Size: 384x288
- Name: mask_rcnn_cmt_b_coco
  In Collection: CMT
  Config: configs/mask_rcnn_cmt_b_coco.py
  Metadata:
    Purpose: Mask R-CNN on CMT-B, for boxes and masks on COCO
    Parameters: 63849100
    FLOPs: 443371939072
    Image Size: 1344x800
- Name: mask_rcnn_cmt_s_coco
  In Collection: CMT
  Config: configs/mask_rcnn_cmt_s_coco.py
  Metadata:
    Purpose: Mask R-CNN on CMT-S, for boxes and masks on COCO, as in the paper
    Parameters: 44466984
    FLOPs: 337237334272
    Image Size: 1344x800
- Name: mask_rcnn_cmt_ti_coco
  In Collection: CMT
  Config: configs/mask_rcnn_cmt_ti_coco.py
  Metadata:
    Purpose: Mask R-CNN on CMT-Ti, for boxes and masks on COCO
    Parameters: 27818450
    FLOPs: 237285423472
    Image Size: 1344x800
- Name: mask_rcnn_cmt_ti_small
  In Collection: CMT
  Config: configs/mask_rcnn_cmt_ti_small.py
  Metadata:
    Purpose: Learns masks from a few dozen images, from scratch, on a CPU
    Parameters: 9026646
    FLOPs: 6570844800
    Image Size: 320x256
- Name: mask_rcnn_cmt_xs_coco
  In Collection: CMT
  Config: configs/mask_rcnn_cmt_xs_coco.py
  Metadata:
    Purpose: Mask R-CNN on CMT-XS, for boxes and masks on COCO
    Parameters: 33534832
    FLOPs: 275083819072
    Image Size: 1344x800
- Name: mask_rcnn_pvtv2_b2_coco
  In Collection: CMT
  Config: configs/mask_rcnn_pvtv2_b2_coco.py
  Metadata:
    Purpose: Mask R-CNN on PVTv2-B2, with CMT-S's recipe, for comparison
    Parameters: 45017264
    FLOPs: 323911843072
    Image Size: 1344x800
- Name: mask_rcnn_r50_coco
  In Collection: CMT
  Config: configs/mask_rcnn_r50_coco.py
  Metadata:
    Purpose: Mask R-CNN on ResNet-50, with CMT-S's recipe, for comparison
    Parameters: 44396336
    FLOPs: 268917513472
    Image Size: 1344x800
- Name: mask_rcnn_swin_t_coco
  In Collection: CMT
  Config: configs/mask_rcnn_swin_t_coco.py
  Metadata:
    Purpose: Mask R-CNN on Swin-T, with CMT-S's recipe, for comparison
    Parameters: 47794602
    FLOPs: 275268590848
    Image Size: 1344x800
- Name: retinanet_cmt_b_coco
  In Collection: CMT
  Config: configs/retinanet_cmt_b_coco.py
  Metadata:
    Purpose: RetinaNet on CMT-B, for boxes on COCO
    Parameters: 54149776
    FLOPs: 427132790784
    Image Size: 1344x800
- Name: retinanet_cmt_s_coco
  In Collection: CMT
  Config: configs/retinanet_cmt_s_coco.py
  Metadata:
    Purpose: RetinaNet on CMT-S, for boxes on COCO, as in the paper
    Parameters: 34549548
    FLOPs: 321144241152
    Image Size: 1344x800
- Name: retinanet_cmt_ti_coco
  In Collection: CMT
  Config: configs/retinanet_cmt_ti_coco.py
  Metadata:
    Purpose: RetinaNet on CMT-Ti, for boxes on COCO
    Parameters: 17573846
    FLOPs: 221411413104
    Image Size: 1344x800
- Name: retinanet_cmt_ti_small
  In Collection: CMT
  Config: configs/retinanet_cmt_ti_small.py
  Metadata:
    Purpose: Learns boxes from a few hundred images, from scratch, on a CPU
    Parameters: 8472918
    FLOPs: 3208654720
    Image Size: 320x256
- Name: retinanet_cmt_xs_coco
  In Collection: CMT
  Config: configs/retinanet_cmt_xs_coco.py
  Metadata:
    Purpose: RetinaNet on CMT-XS, for boxes on COCO
    Parameters: 23399284
    FLOPs: 259136781120
    Image Size: 1344x800
- Name: retinanet_pvtv2_b2_coco
  In Collection: CMT
  Config: configs/retinanet_pvtv2_b2_coco.py
  Metadata:
    Purpose: RetinaNet on PVTv2-B2, with CMT-S's recipe, for comparison
    Parameters: 35099828
    FLOPs: 307818749952
    Image Size: 1344x800
- Name: retinanet_r50_coco
  In Collection: CMT
  Config: configs/retinanet_r50_coco.py
  Metadata:
    Purpose: RetinaNet on ResNet-50, with CMT-S's recipe, for comparison
    Parameters: 37968692
    FLOPs: 250487537664
    Image Size: 1344x800
- Name: retinanet_swin_t_coco
  In Collection: CMT
  Config: configs/retinanet_swin_t_coco.py
  Metadata:
    Purpose: RetinaNet on Swin-T, with CMT-S's recipe, for comparison
    Parameters: 38458606
    FLOPs: 258786017280
    Image Size: 1344x800
- Name: rtmdet_cmt_s_coco
  In Collection: CMT
  Config: configs/rtmdet_cmt_s_coco.py
  Metadata:
    Purpose: RTMDet on CMT-S, for boxes on COCO
    Parameters: 33792052
    FLOPs: 60376166400
    Image Size: 640x640
- Name: transposed_cmt_s_ade20k
  In Collection: CMT
  Config: configs/transposed_cmt_s_ade20k.py
  Metadata:
    Purpose: Our upsampling head on CMT-S, for ADE20K
    Parameters: 28771684
    FLOPs: 44677595136
    Image Size: 512x512
- Name: transposed_cmt_ti_small
  In Collection: CMT
  Config: configs/transposed_cmt_ti_small.py
  Metadata:
    Purpose: Learns to label pixels from a few hundred images, from scratch, on a CPU
    Parameters: 7902104
    FLOPs: 1403198592
    Image Size: 256x192
- Name: upernet_cmt_s_ade20k
  In Collection: CMT
  Config: configs/upernet_cmt_s_ade20k.py
  Metadata:
    Purpose: UPerNet on CMT-S, for ADE20K
    Parameters: 54623588
    FLOPs: 235326013440
    Image Size: 512x512
- Name: upernet_pvtv2_b2_ade20k
  In Collection: CMT
  Config: configs/upernet_pvtv2_b2_ade20k.py
  Metadata:
    Purpose: UPerNet on PVTv2-B2, with CMT-S's recipe, for comparison
    Parameters: 55337708
    FLOPs: 234799759360
    Image Size: 512x512
- Name: upernet_r50_ade20k
  In Collection: CMT
  Config: configs/upernet_r50_ade20k.py
  Metadata:
    Purpose: UPerNet on ResNet-50, with CMT-S's recipe, for comparison
    Parameters: 66496876
    FLOPs: 236606980096
    Image Size: 512x512
- Name: upernet_swin_t_ade20k
  In Collection: CMT
  Config: configs/upernet_swin_t_ade20k.py
  Metadata:
    Purpose: UPerNet on Swin-T, with CMT-S's recipe, for comparison
    Parameters: 59941862
    FLOPs: 236864792448
    Image Size: 512x512
- Name: cmt_micro.safetensors
  In Collection: Starting weights
  Weights: cmt_dense://micro
  Metadata:
    Purpose: Our light detector on CMT-Micro. It ships with the package
    Parameters: 1493195
    FLOPs: 124460800
    Image Size: 160x160
- Name: cmt_tiny.pth
  In Collection: Starting weights
  Weights: https://github.com/ggjy/CMT.pytorch/releases/download/release-v1/cmt_tiny.pth
  Metadata:
    Purpose: The authors' CMT-Ti, trained on ImageNet. It is downloaded
    Parameters: 7736546
    FLOPs: 626098600
    Image Size: 160x160
- Name: cmt_xs.pth
  In Collection: Starting weights
  Weights: https://github.com/ggjy/CMT.pytorch/releases/download/release-v1/cmt_xs.pth
  Metadata:
    Purpose: The authors' CMT-XS, trained on ImageNet. It is downloaded
    Parameters: 13429888
    FLOPs: 1527170688
    Image Size: 192x192
- Name: cmt_small.pth
  In Collection: Starting weights
  Weights: https://github.com/ggjy/CMT.pytorch/releases/download/release-v1/cmt_small.pth
  Metadata:
    Purpose: The authors' CMT-S, trained on ImageNet. It is downloaded
    Parameters: 24315960
    FLOPs: 4000232208
    Image Size: 224x224
- Name: cmt_base.pth
  In Collection: Starting weights
  Weights: https://github.com/ggjy/CMT.pytorch/releases/download/release-v1/cmt_base.pth
  Metadata:
    Purpose: The authors' CMT-B, trained on ImageNet. It is downloaded
    Parameters: 43651996
    FLOPs: 9270231040
    Image Size: 256x256
