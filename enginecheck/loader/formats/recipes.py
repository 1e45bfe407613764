"""Keys that record how a quantiser found the weights, or which kernel to pick. None changes what the tensors mean."""

from enginecheck.loader.formats.quant_config import QuantConfig


def _keys(text: str) -> frozenset[str]:
    return frozenset(text.split())


AUTO_ROUND = _keys(
    """
    amp amp_dtype autoround_version batch_size dataset disable_opt_rtn dynamic_max_gap enable_alg_ext enable_full_range
    enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input enable_torch_compile gradient_accumulate_steps
    iters low_cpu_mem_usage low_gpu_mem_usage lr lr_scheduler minmax_lr n_blocks n_samples nblocks not_use_best_mse
    nsamples packing_format provider quant_block_list sampler scale_dtype seed seqlen supported_types sym train_bs
    use_quant_input block_name_to_quantize to_quant_block_names act_data_type act_dynamic act_group_size act_sym
    static_attention_granularity static_kv_granularity fp8_dtype_flavor model_free
    """
)
"""AutoRound writes its own settings into the block of whichever method it exports to."""

INTEGERS = AUTO_ROUND | _keys(
    """
    act_group_aware backend cache_block_outputs damp_auto_increment damp_percent device disable_exllama
    disable_exllamav2 do_fuse exllama_config fuse_max_seq_len gptaq gptaq_alpha gptaq_memory_device hyb_act
    max_input_length meta model_file_base_name model_name_or_path model_seqlen module_name_preceding_first_block
    modules_to_fuse mse offload_to_disk offload_to_disk_path pack_impl pad_token_id parallel_packing static_groups
    tokenizer true_sequential use_cuda_fp16 use_exllama use_exllama_v2 v2 v2_alpha v2_memory_device zero_point
    """
)
"""With those of AutoGPTQ, AutoAWQ, Optimum and GPTQModel."""

RENAMED = (
    ("language_model.model.", "model.language_model."),
    ("language_model.lm_head", "lm_head"),
    ("model.language_model.", "model."),
    ("language_model.model.", "model."),
    ("block_sparse_moe", "mlp"),
)
"""A config may name a module as transformers holds it, and the file as its publisher did: the file's name first."""

_ROTATIONS = ("rotation", "rotation_config", "rotation_configs", "hadamard_config", "spinquant_config")


def read_shared(block: QuantConfig) -> None:
    """Read what AutoRound and GPTQModel add to any method's block and is more than a recipe."""
    for name in _ROTATIONS:
        block.forbid(name, "rotates the weights")
    block.forbid("adapter", "adds an adapter to the quantised weights")
    if block.typed("act_bits", 16) < 16:
        block.note_activations("act_bits")
    for name in ("static_kv_dtype", "static_attention_dtype", "attention_input_activations"):
        if block.get(name):
            block.note_activations(name)


def read_extra_config(block: QuantConfig, bits: int) -> None:
    """AutoRound's settings for single modules. Only its own loader reads them, so they may not change the width."""
    modules = block.inner("extra_config")
    for name in modules.values:
        module = modules.inner(name)
        read_shared(module)
        if bits != module.typed("bits", bits) < 16:
            raise module.invalid("bits", f"where the method has {bits}")
        module.close((*AUTO_ROUND, "data_type", "group_size"))
