"""Every kind of call that the stress script makes, by the name that --ops takes."""

from stressing.families import attention, conv3d, moe, norms, products, quantize, top_k

FAMILIES = {
    name: family
    for module in (products, moe, quantize, conv3d, norms, attention, top_k)
    for name, family in module.FAMILIES.items()
}
