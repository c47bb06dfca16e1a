"""The 256×256 kernels whose loops the docs give figures for, as client flags."""

from rocroller.client import arguments, kernels

_OUT = "--type_C=bf16 --type_D=bf16 --auto --mac_m=256 --mac_n=256"
_BF16 = f"{_OUT} --type_A=bf16 --type_B=bf16 --mac_k=64"
_FP8 = f"{_OUT} --type_A=fp8 --type_B=fp8 --mac_k=128"
_FP4 = f"{_OUT} --type_A=fp4 --type_B=fp4 --mac_k=256 --scale_A=Separate --scale_B=Separate"
_TN = "--trans_A=T --trans_B=N"
_SHUFFLED = "--scaleSkipPermlane=PreSwizzleScaleGFX950"

FLAGS = {
    "gfx942-bf16": f"--arch=gfx942 {_BF16} {_TN}",
    "gfx950-bf16": f"--arch=gfx950 {_BF16} {_TN}",
    "gfx942-fp8": f"--arch=gfx942 {_FP8} {_TN}",
    "gfx950-fp8": f"--arch=gfx950 {_FP8} {_TN}",
    "gfx950-mxfp4": f"--arch=gfx950 {_FP4} {_TN}",
    "gfx950-mxfp4-shuffled": f"--arch=gfx950 {_FP4} {_TN} {_SHUFFLED}",
    "gfx1250-bf16": f"--arch=gfx1250 {_BF16} {_TN}",
    "gfx1250-mxfp4": f"--arch=gfx1250 {_FP4} {_TN}",
}


def recipe(name, *more):
    return kernels.recipe(arguments.parse([*FLAGS[name].split(), *more]).given)


def kernel(name, *more):
    return kernels.generate(recipe(name, *more))
