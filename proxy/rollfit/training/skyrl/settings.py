"""What becomes of each of SkyRL's settings. refusals.py has what depends on their values."""

from rollfit.training.plugin.findings import (
    HONOURED,
    UNRELATED,
    refused,
    replaced,
    translated,
    under,
    unused,
)

_TEMPLATE = translated("The servers and the gateways render prompts with it.")
_ROWS = translated("Turns that extend each other share a row, and any other starts a new one.")
_ROUTES = translated("The servers and the gateways give each row its routed experts.")
_CUT = "A rollout that ended on a cut reply, or on a prompt that did not fit,"

_SAMPLING = {
    "temperature top_p top_k min_p repetition_penalty additional_kwargs": translated(
        "Pinned on every call of the agent's."
    ),
    "stop": translated("Every reply to the agent also ends on these, and keeps them in its text."),
    "max_generate_length": translated("The cap of each reply."),
    "logprobs": unused("Each sampled token's logprob is always recorded."),
}

_GENERATOR = {
    "n_samples_per_prompt eval_n_samples_per_prompt": translated(
        "A group is this many plays of one task."
    ),
    "max_input_length": translated("The cap of each prompt."),
    "max_turns": translated("The most calls that a rollout may make, as rollfit.max_calls."),
    "apply_overlong_filtering": translated(f"{_CUT} carries no loss."),
    "zero_reward_on_non_stop": translated(f"{_CUT} gets a reward of 0."),
    "chat_template chat_template_kwargs": _TEMPLATE,
    "step_wise_trajectories merge_stepwise_output": _ROWS,
    "use_cache_salt": unused("The gateways always keep the caches of different weights apart."),
    "batched use_conversation_multi_turn append_eos_token_after_stop_str_in_multi_turn": replaced(
        "play is the agent, and makes its own messages."
    ),
    "vision_language_generator": replaced("play sends the images, and each row gets its own."),
}

_ENGINE = {
    "backend model_dtype served_model_name engine_init_kwargs speculative_config": HONOURED,
    "external_proxy_url external_server_urls": HONOURED,
    "router_init_kwargs": unused("The gateways choose the server of each call."),
    "enable_return_routed_experts": _ROUTES,
    "enable_return_sample_support_set": refused("Rows hold no candidate tokens. Leave it out."),
    "enable_pd": refused(
        "It needs SkyRL's router, and the gateways call the servers directly. Leave it out."
    ),
    # Where the servers run, how fast, and how they get their weights.
    """
    run_engines_locally num_engines tensor_parallel_size pipeline_parallel_size data_parallel_size
    expert_parallel_size distributed_executor_backend vllm_v1_disable_multiproc async_engine
    enable_prefix_caching enable_chunked_prefill max_num_batched_tokens max_num_seqs enforce_eager
    gpu_memory_utilization use_expandable_segments language_model_only enable_ray_prometheus_stats
    fully_sharded_loras scale_moe_lora_rank weight_sync_backend delta_weight_sync
    weight_transfer_threshold_cuda_ipc_GB offload_kv_for_weight_sync fp8_weight_sync_mode
    fp8_weight_sync_exclude_modules num_prefill prefill_init_kwargs decode_init_kwargs
    """: UNRELATED,
}

_ALGORITHM = {
    "advantage_estimator grpo_norm_by_std gamma lambd advantage_batch_normalize": HONOURED,
    "use_kl_in_reward kl_ctrl kl_estimator_type use_kl_loss kl_loss_coef": HONOURED,
    "dynamic_sampling zero_variance_filter zero_variance_filter_tol": HONOURED,
    "policy_loss_type loss_reduction max_seq_len temperature": HONOURED,
    "off_policy_correction use_tis tis_imp_ratio_cap": HONOURED,
    "enable_sample_support_replay": refused("Rows hold no candidate tokens. Leave it out."),
    """
    use_entropy_loss entropy_loss_coef eps_clip_low eps_clip_high clip_ratio_c value_clip
    value_head_prefix sapo clip_cov kl_cov cispo dppo enable_score_centering
    """: UNRELATED,
}

_TRAINER = {
    "policy.model.path policy.model.lora critic.model.path fully_async mtp": HONOURED,
    "train_batch_size policy_mini_batch_size critic_mini_batch_size max_prompt_length": HONOURED,
    "policy.megatron_config.moe_enable_routing_replay": _ROUTES,
    "project_name run_name": translated("They name the run in the gateways' stores."),
    "fully_async.simulate_training": refused(
        "It builds no model, so there is nothing to train. Leave it out."
    ),
}

_SECTIONS = {
    "environment": replaced('play is the environment, and gets task["env_class"].'),
    # Of these, only the settings that are named above bear on rollouts or rewards.
    "trainer data": UNRELATED,
}

SETTINGS = {
    **under("generator", _GENERATOR),
    **under("generator.sampling_params", _SAMPLING),
    **under("generator.eval_sampling_params", _SAMPLING),
    **under("generator.inference_engine", _ENGINE),
    **under("trainer.algorithm", _ALGORITHM),
    **under("trainer", _TRAINER),
    **under("", _SECTIONS),
}
