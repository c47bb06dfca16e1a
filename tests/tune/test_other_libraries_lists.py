"""The lists of hipBLASLt, rocBLAS, TunableOp and AITER are read as the problems that they state."""

from pathlib import Path

import pytest
from support.client import run

import rocroller as rr
from rocroller.client.options import DEFAULTS, PROBLEM, TYPES, in_groups
from rocroller.runtime import tuning_table
from rocroller.tune import shapes
from rocroller.tune.workers import Job

LT, ROC = "hipblaslt-bench -m 64 -n 32 -k 128", "rocblas-bench -m 256 -n 32 -k 128"
FP4 = f"{LT} --transA T --a_type f4_r --b_type f4_r"
BF16_YAML = "a_type: bf16_r, b_type: bf16_r, c_type: bf16_r, d_type: bf16_r"
RESULTS = (
    "[0]:transA,transB,grouped_gemm,batch_count,m,n,k,alpha,lda,stride_a,beta,a_type,b_type,c_type,"
    "d_type,compute_type,scaleA,activation_type,bias_vector,bias_type,hipblaslt-Gflops,us,later\n"
)
RESULT = "    T,N,0,1,64,32,128,1,128,8192,0,f16_r,f16_r,f32_r,f32_r,f32_r,0,{},9.5,4.1,x\n"
MX_VALUES = ("E8M0", (1, 32))
AITER = "M,N,K,bias,dtype,outdtype,scaleAB,bpreshuffle\n64,32,128,"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROCROLLER_EMULATE", "1")


def read(text, name="list.txt", **flags):
    Path(name).write_text(text)
    return shapes.read(name, {"arch": "gfx950"} | flags)


def described(gemm):
    """Sizes, transposes, the types of A, B and D, and all else that is not a BLAS's default."""
    options = in_groups(gemm.options, PROBLEM, TYPES)
    head = "{M}x{N}x{K} {trans_A}{trans_B} {type_A},{type_B},{type_D}".format(**options)
    usual = DEFAULTS | {"alpha": 1, "beta": 0, "type_C": options["type_D"]}
    shown = "M N K trans_A trans_B type_A type_B type_D arch scaleBlockSize"
    more = {
        k: v
        for k, v in options.items()
        if k not in shown.split() and v not in (usual[k], *MX_VALUES)
    }
    more |= {f"stride_{x}": stride for x, stride in gemm.batch_strides.items()}
    words = [head, *(f"{name}={value}" for name, value in more.items())]
    words += [f"{v.name}[{''.join(v.axes)}]:{v.dtype}" for v in gemm.epilogue.vectors]
    words += [gemm.epilogue.activation, "row-major" if gemm.row_major else "none"]
    return " ".join(word for word in words if word != "none")


HALF = "64x32x128 NN half,half,half"
MX = "scale_A=Separate scale_B=Separate"
BLOCKS_OF_128 = (
    f"{MX} scaleType_A=float scaleType_B=float scaleBlock_A=(1, 128) scaleBlock_B=(128, 128)"
)
SHUFFLED_MX = f"{MX} scaleSkipPermlane=PreSwizzleScaleGFX950"


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (LT, HALF),
        (f"\x1b[32m{LT}\x1b[0m", HALF),
        ("\x1b[1mGemmTunableOp_Half_NN\x1b[0m,nn_64_32_128", HALF),
        ("./hipblaslt-bench -i 5", "128x128x128 NN half,half,half"),
        (f"{LT} -r bf16_r", "64x32x128 NN bf16,bf16,bf16"),
        (f"{LT} --c_type s --d_type s --precision=BF16_R", "64x32x128 NN bf16,bf16,float"),
        ("hipblaslt-bench --sizem=64 \\\r\n --sizen 32 --sizek '128' 2>&1 | tee -a x", HALF),
        (f"# {LT} -r s\nhipblaslt-bench --help\n[1][Bench] {LT} --solution_index -21 -v", HALF),
        (f"{LT} --transA C --transB t", "64x32x128 TT half,half,half"),
        (f"{LT} --alpha -2.5e0 --beta 1 --lda 72 --ldb 1", f"{HALF} alpha=-2.5 beta=1.0 lda=72"),
        (f"{LT} --batch 3 --stride_a 0 --stride_b 5000", f"{HALF} batch=3 stride_B=5000"),
        (f"{LT} --batch_count 3 --stride_a 0 --any_stride", f"{HALF} batch=3 stride_A=0"),
        (f"{LT} -r i8_r --c_type i --d_type i", "64x32x128 NN int8,int8,int32 type_acc=int32"),
        (f"{FP4} --scaleA 3 --scaleB 3", f"64x32x128 TN fp4,fp4,half {MX}"),
        (f"{FP4} --scaleA 1001 --scaleB 1001", f"64x32x128 TN fp4,fp4,half {SHUFFLED_MX}"),
        (
            f"{LT} --transA T --a_type f4_r --scaleA 4",
            "64x32x128 TN fp4,half,half scale_A=Separate scaleBlock_A=(1, 16)",
        ),
        (
            f"{LT} --a_type f8_r --b_type f8_r --scaleA 5 --scaleB 5",
            f"64x32x128 NN fp8,fp8,half {MX} scaleType_A=E4M3 scaleType_B=E4M3",
        ),
        (
            f"{LT} --transA T --a_type f4_r --scaleA 6",
            "64x32x128 TN fp4,half,half scale_A=Separate scaleType_A=E4M3 scaleBlock_A=(1, 16)",
        ),
        (f"{LT} --transA T --swizzleA", "64x32x128 TN half,half,half pretileA=(16, 8)"),
        (f"{LT} --bias_vector --activation_type gelu", f"{HALF} bias[m]:f16 gelu"),
        (f"{LT} --bias_type f32_r --bias_source d --aux_type f16_r", HALF),
        (
            f"{LT} --batch 2 --bias_vector --bias_stride 64 --bias_type s",
            f"{HALF} batch=2 bias[bm]:f32",
        ),
        (
            f"{LT} -r s --a_type f8_r --b_type bf8_r --scaleA 1 --scaleB 2 --bias_vector",
            "64x32x128 NN fp8,bf8,float scale_A[]:f32 scale_B[n]:f32 bias[m]:bf16",
        ),
        (
            f"{LT} --scaleC --scaleD --scaleAlpha_vector",
            f"{HALF} scale_alpha[m]:f32 scale_C[]:f32 scale_D[]:f32",
        ),
        (
            f"loading\n- {{ function: matmul, M: 64, N: 32, K: 128, transA: T, {BF16_YAML}, "
            "bias_vector: true, bias_type: f32_r, use_e: false, compute_type: c_f32_r, "
            "activation_type: relu, scaleA: 0, swizzleA: false, call_count: 7 }",
            "64x32x128 TN bf16,bf16,bf16 bias[m]:f32 relu",
        ),
        (
            "- M: 64\n  function: matmul\n  " + BF16_YAML.replace(", ", "\n  "),
            "64x128x128 NN bf16,bf16,bf16",
        ),
        (
            f"Is supported 1\n{RESULTS}{RESULT.format('swish,1,non-supported type')}Winner:\n",
            "64x32x128 TN half,half,float bias[m]:f32 swish",
        ),
        (
            (RESULTS + RESULT.format("none,0,f32_r")).replace(",", ";"),
            "64x32x128 TN half,half,float",
        ),
        (
            "rocblas-bench -f gemm_ex --transposeA T --transposeB N -m 64",
            "64x128x128 TN float,float,float ldc=128 ldd=128",
        ),
        (
            f"{ROC} -f gemm_ex --a_type h --b_type h --c_type h --d_type h --flags 0 --batch 4",
            "256x32x128 NN half,half,half",
        ),
        (
            f"rocblas-bench -f axpy -n 9\n{ROC} -f gemm -r d --ldc 260 --atomics_not_allowed",
            "256x32x128 NN double,double,double ldc=260 ldd=260 type_acc=double",
        ),
        (
            f"{ROC} -f gemm_strided_batched --batch_count 2 --stride_a 0 --stride_b 4096 "
            "--stride_c 1",
            "256x32x128 NN float,float,float batch=2 stride_A=0",
        ),
        (
            "- { rocblas_function: \"rocblas_dgemm\", atomics_mode: atomics_allowed, transA: 'N', "
            "transB: 'T', M: 64, N: 32, K: 8, alpha: 1.0, lda: 64, beta: 1.0, call_count: 2 }",
            "64x32x8 NT double,double,double beta=1.0 type_acc=double",
        ),
        ("GemmTunableOp_BFloat16_TN,tn_64_32_128_ld_128_128_64", "64x32x128 TN bf16,bf16,bf16"),
        (
            "Validator,PT_VERSION,2.4.0\nGemmTunableOp_Half_NN,nn_64_32_128,Gemm_Rocblas_21,0.01",
            HALF,
        ),
        (
            "GemmAndBiasTunableOp_Half_NN,nn_64_32_128_ld_72_128_64,Default,0.1,- { function: "
            "matmul, M: 64, alpha: 2.000000, c_type: f16_r, activation: GELU, bias_type: f16_r }",
            f"{HALF} alpha=2.0 lda=72 bias[m]:f16 gelu",
        ),
        (
            "GemmStridedBatchedTunableOp_float_NT,nt_64_32_128_B_5_ld_64_32_64",
            "64x32x128 NT float,float,float batch=5",
        ),
        (
            "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e5m2_BFloat16_TN,"
            "tn_64_32_128_ld_128_128_64_rw_1_bias_BFloat16",
            "64x32x128 TN fp8,bf8,bf16 scale_A[m]:f32 scale_B[n]:f32 bias[m]:bf16",
        ),
        (
            "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_Float8_e4m3fn_TN,"
            "tn_64_32_128_ld_128_128_64_rw_0_bias_None",
            "64x32x128 TN fp8,fp8,fp8 scale_A[]:f32 scale_B[]:f32",
        ),
        (
            f"{AITER}TRUE,torch.bfloat16,torch.float32,False,True",
            "64x32x128 TN bf16,bf16,float pretileB=(8, 16) bias[n]:f32 row-major",
        ),
        (
            "M,N,K,q_dtype_w\n64, 32, 128,torch.int8",
            "64x32x128 TN int8,int8,bf16 type_acc=int32 scale_A[m]:f32 scale_B[n]:f32 row-major",
        ),
        ("B,M,N,K,dtype,alpha,bias\n2,64,32,128,f16_r,1,False", f"{HALF} batch=2"),
    ],
)
def test_the_problem_is_the_one_stated(text, problem):
    assert list(map(described, read(text))) == [problem]


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        (
            "dsv3_a4w4_blockscale_untuned_gemm.csv",
            "M,N,K\n64,32,256",
            f"64x32x256 TN fp4,fp4,bf16 {SHUFFLED_MX} pretileB=(32, 16) row-major",
        ),
        (
            "a8w8_bpreshuffle_tuned_gemm.csv",
            "gfx,cu_num,M,N,K,q_dtype_w,kernelId,us\ngfx950,256,64,32,128,torch.float8_e4m3fn,3,2",
            "64x32x128 TN fp8,fp8,bf16 pretileB=(16, 16) scale_A[m]:f32 scale_B[n]:f32 row-major",
        ),
        (
            "a8w8_blockscale_untuned_gemm_ds_v3.csv",
            "M,N,K\n64,32,256",
            f"64x32x256 TN fp8,fp8,bf16 {BLOCKS_OF_128} row-major",
        ),
        (
            "a8w8_blockscale_bpreshuffle_untuned_gemm.csv",
            "M,N,K,q_dtype_w\n64,32,256,torch.float8_e4m3fn",
            f"64x32x256 TN fp8,fp8,bf16 {BLOCKS_OF_128} transScale_A=N pretileB=(16, 16) row-major",
        ),
        (
            "bf16_untuned_batched_gemm.csv",
            "B,M,N,K\n2,64,32,128",
            "64x32x128 TN bf16,bf16,bf16 batch=2 row-major",
        ),
    ],
)
def test_the_name_of_aiters_file_says_its_operator(name, text, problem):
    assert list(map(described, read(text, name))) == [problem]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"{LT} --grouped_gemm", "takes a group"),
        (f"{LT} -m 65", "m cannot be '64 65'"),
        ("hipblaslt-bench -m $M", "m cannot be '$M'"),
        (f"{LT} --gradient", "gradient"),
        (f"{LT} --use_e --activation_type gelu", "auxiliary"),
        (f"{LT} --amaxD", "maximum"),
        (f"{LT} --batch_mode 1", "array of pointers"),
        (f"{LT} --batch 2 --stride_d 0 --any_stride", "overwrite"),
        (f"{LT} --new_thing 3", "'new_thing' is no field of hipblaslt-bench"),
        (f"{LT} --activation_type mish", "activation_type cannot be 'mish'"),
        (f"{LT} -r s --compute_type xf32_r", "xf32"),
        (f"{LT} -r s --compute_type f32_bf16_r", "converted from f32 to bf16"),
        (f"{LT} --compute_input_typeB f8_r", "B is converted from f16 to fp8"),
        (f"{LT} --a_type f8_fnuz_r --b_type f8_fnuz_r", "A is float8_e4m3fnuz, but gfx950"),
        (f"{LT} -r f32_c", "a real type"),
        (f"{LT} --swizzleA", "TN product"),
        (f"{LT} --a_type bf16_r", "no matrix instruction multiplies bf16 × f16"),
        (f"{FP4} --scaleA 6 --scaleB 3", "a format for weights alone"),
        (f"{FP4} --scaleA 7", "no scales in e5m3"),
        (f"{FP4} --scaleA 3 --scaleABlockRowSize 16", "16x1"),
        (f"{FP4} --scaleA 3 --scaleB 1001", "differ in order"),
        ("- {function: matmul, M: 64, a_type: f16_r}", "type_B is missing"),
        (f"- {{function: matmul, M: [64, 128], {BF16_YAML}}}", "m cannot be"),
        (RESULTS + RESULT.format("none,0"), "22 cells under 23 columns"),
        (RESULTS.replace("scaleA", "sparse") + RESULT.format("none,0,f32_r"), "'sparse' is no"),
        ("transA,transB,M,N,K,rocblas-Gflops\nN,N,1,2,3,4", "do not name their function"),
        (ROC, "names no function"),
        (f"{ROC} -f gemm_batched_ex", "array of pointers"),
        (f"{ROC} -f gemm_ex -r h --compute_type s --flags 4", "rounds"),
        (f"{ROC} -f gemm --math_mode 1", "xf32"),
        (f"{ROC} -f gemm --alphai 1", "complex"),
        ("GemmTunableOp_tf32_TN,tn_64_32_128_ld_128_128_64", "xf32"),
        ("GemmTunableOp_c10::complex<float>_TN,tn_64_32_128", "a real type"),
        ("GemmTunableOp_Half_TN,tn_64_32_128_ld_128_128_64_new_1", "are known here"),
        ("M,N,K,outdtype,q_type\n1,2,3,torch.bfloat16,per_1x128", "'q_type' is no field of AITER"),
    ],
)
def test_what_cannot_be_tuned_is_refused_with_its_line(text, words):
    Path("list.txt").write_text(text)
    outcome = run("tune list.txt --arch gfx950 -o table.json")
    assert outcome.is_refusal and words in outcome.err and "list.txt:" in outcome.err
    assert outcome.err.count("\n") == 1 and not Path("table.json").exists()


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("batched_gemm_a8w8_blockscale_mxscale_tuned.csv", "M,N,K\n1,2,3", "is not known here"),
        ("llama_untuned_gemm.csv", "M,N,K\n1,2,3", "give --type_A"),
        ("untuned_fmoe.csv", "token,model_dim,inter_dim\n1,2,3", "fused MoE"),
    ],
)
def test_aiters_other_files_are_refused(name, text, words):
    with pytest.raises(rr.Error, match=words):
        read(text, name)


def test_flags_hold_only_where_a_line_says_nothing():
    (gemm,) = read(f"{LT} --transA N", trans_A="T", trans_B="T")
    assert described(gemm) == "64x32x128 NT half,half,half"


def test_the_listed_chip_is_the_default():
    text = "Validator,GCN_ARCH_NAME,gfx90a:sramecc+\nGemmTunableOp_Half_NN,nn_64_32_128"
    assert [read(text, arch=arch)[0].target.name for arch in (None, "gfx942")] == [
        "gfx90a",
        "gfx942",
    ]
    assert read(f"{LT} --a_type f8_r --b_type f8_r", arch=None)[0].target.name == "gfx950"


def test_a_candidate_is_timed_on_the_stated_strides():
    (gemm,) = read(f"{LT} --batch 3 --stride_a 0 --stride_b 4097 --any_stride")
    job = Job(gemm, rr.Solution(tile=(32, 32, 32)))
    kernel = job.kernel()
    assert [tensor.align for tensor in kernel.command.tensors] == [16, 2, 16, 16]
    storage = job.trial(kernel)._storage
    assert [storage[name].array.strides[0] for name in "AB"] == [0, 2 * 4097]


def test_a_shape_that_is_too_large_is_refused_before_any_kernel_is_built(monkeypatch):
    monkeypatch.setattr(Job, "kernel", lambda job: pytest.fail("a kernel was built"))
    outcome = run("tune --shape 2000000x2000000x64 -j 1 --arch gfx942 -o table.json")
    assert outcome.code == 1 and "over the limit of 128" in outcome.err


def test_the_rest_is_tuned_if_asked_and_serves_the_library():
    Path("a.log").write_text(f"{LT} --gradient\n{LT} --a_type bf16_r")
    Path("b.csv").write_text(f"{AITER}True,torch.float16,torch.float16,False,False")
    outcome = run("tune a.log b.csv --skip-refused --budget 1 -j 1 --arch gfx942 -o table.json")
    assert outcome.code == 0 and outcome.err.count("is left out") == 2
    x, w = rr.spec((64, 128), rr.f16), rr.spec((32, 128), rr.f16)
    command = rr.compile(lambda x, w: x @ w.T, x, w, arch="gfx942").command
    key = tuning_table.key_of(command, "gfx942", {"m": 64, "n": 32, "k": 128})
    assert list(tuning_table.read(Path("table.json"))) == [key]


def test_a_bias_has_the_encoding_of_its_matrix():
    (gemm,) = read("GemmAndBiasTunableOp_Float8_e4m3fnuz_TN,tn_128_64_128", arch="gfx942")
    assert described(gemm) == "128x64x128 TN fp8,fp8,fp8 bias[m]:fp8_fnuz"
