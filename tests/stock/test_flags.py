"""Each of ComfyUI's flags, and what it means for the workers. A flag that is in none of these lists fails."""

import pytest

from support.graphs import text_to_latent

pytestmark = pytest.mark.comfyui

# They change results or memory inside ComfyUI's modules, and a worker sets them before it imports those.
SENT = dict.fromkeys(
    [
        "force_fp32",
        "force_fp16",
        "fp32_unet",
        "fp64_unet",
        "bf16_unet",
        "fp16_unet",
        "fp8_e4m3fn_unet",
        "fp8_e5m2_unet",
        "fp8_e8m0fnu_unet",
        "fp16_vae",
        "fp32_vae",
        "bf16_vae",
        "fp8_e4m3fn_text_enc",
        "fp8_e5m2_text_enc",
        "fp16_text_enc",
        "fp32_text_enc",
        "bf16_text_enc",
        "fp16_intermediates",
        "force_channels_last",
        "supports_fp8_compute",
        "enable_triton_backend",
        "disable_triton_backend",
        "use_split_cross_attention",
        "use_quad_cross_attention",
        "use_pytorch_cross_attention",
        "disable_xformers",
        "force_upcast_attention",
        "dont_upcast_attention",
        "force_non_blocking",
        "deterministic",
        "disable_cuda_graphs",
        "disable_comfy_compiler",
        "assert_graph_breaks",
        "mmap_torch_files",
    ],
    True,
) | {"default_hashing_function": "md5", "fast": ["autotune", "cublas_ops", "fp16_accumulation", "fp8_matrix_mult"]}
SENT_BUT_NEED_A_GPU = ["use_sage_attention", "use_flash_attention", "use_ck_attention"]
ELSEWHERE = {
    "reserve_vram vram_headroom": "test_comfy_memory.py: test_workers_leave_free_what_comfyuis_flags_reserve",
    "novram disable_smart_memory": "below",
    "highvram gpu_only": "test_calls.py: the caller's own copy leaves the card",
    "disable_dynamic_vram enable_dynamic_vram": "test_default_comfyui.py: workers follow the model's patcher",
    "cuda_device default_device cuda_malloc disable_cuda_malloc": "core/test_devices.py: the workers' environment",
}
NOT_FOR_WORKERS = {
    "cpu cpu_vae lowvram directml oneapi_device_selector": "the launcher's devices say where its models run",
    """async_offload disable_async_offload disable_pinned_memory disable_nvml_pressure disable_mmap fast_disk
    disable_fast_disk high_ram""": "they tune ComfyUI's own offloading; workers map the files, and pin no weights",
    "cache_ram cache_classic cache_lru cache_none preview_method preview_size": "the caller runs the graph",
    """listen port tls_keyfile tls_certfile enable_cors_header max_upload_size base_directory extra_model_paths_config
    output_directory temp_directory input_directory user_directory models_directory auto_launch disable_auto_launch
    enable_manager disable_manager_ui enable_manager_legacy_ui enable_agent debug_hang dont_print_server
    quick_test_for_ci windows_standalone_build disable_metadata disable_all_custom_nodes whitelist_custom_nodes
    disabled_nodes_config disable_partner_nodes offline disable_api_nodes multi_user verbose log_stdout
    front_end_version front_end_root enable_compress_response_body comfy_api_base database_url enable_assets
    disable_assets enable_asset_hashing feature_flag list_feature_flags""": "the server's",
}


def test_no_flag_is_new_to_us(comfy):
    known = {*SENT, *SENT_BUT_NEED_A_GPU, *" ".join([*ELSEWHERE, *NOT_FOR_WORKERS]).split()}
    assert [name for name in comfy.call("stock.flags:names") if name not in known] == []


def test_a_worker_runs_comfyui_with_the_callers_flags_and_is_told_no_path_or_address(comfy):
    present = comfy.call("stock.flags:names")
    values = {name: value for name, value in SENT.items() if name in present}
    assert comfy.call("stock.flags:on_a_new_worker", values=values) == [values, True]
    flags = comfy.call("stock.flags:described", values=dict.fromkeys(SENT_BUT_NEED_A_GPU, True))["flags"]
    assert all(flags[name] for name in SENT_BUT_NEED_A_GPU) and not {"listen", "base_directory"} & flags.keys()


def test_novram_keeps_no_weights_on_the_workers_cards_unless_the_launcher_says_so(comfy):
    assert comfy.call("stock.flags:weights_under_novram") == ["stream", "shard"]


def test_without_smart_memory_workers_let_go_after_each_prompt(comfy):
    comfy.call("stock.flags:disable_smart_memory", is_on=True)
    try:
        calls = comfy.pool("cpu:2")["calls"]
        comfy.run(text_to_latent({"devices": "cpu:2"}, "launched", seed=comfy.fresh_seed()))
        assert comfy.pool("cpu:2")["calls"] > calls and comfy.pool("cpu:2")["models"] == 0
    finally:
        comfy.call("stock.flags:disable_smart_memory", is_on=False)


def test_only_an_attention_that_nobody_chose_gives_way_to_a_faster_one(comfy):
    assert comfy.call("stock.flags:gives_way_to_measured_kernels") == [True, False, False, False]
