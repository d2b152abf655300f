"""torchvision's RetinaNet, FCOS, SSD and SSDlite."""
