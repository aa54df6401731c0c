"""What tlcoord's programs leave to the ecosystem's own libraries. common/base/python_helper.h runs these modules."""
