"""What becomes of each of GRPOConfig's own settings. configuration.py has the other refusals."""

from rollfit.training.plugin.findings import (
    HONOURED,
    UNRELATED,
    refused,
    replaced,
    translated,
    under,
    unused,
)

_SETTINGS = {
    "temperature top_p top_k min_p repetition_penalty": translated(
        "Pinned on every call of the agent's."
    ),
    "max_completion_length": translated("The cap of each reply."),
    "num_generations num_generations_eval": translated("A group is this many plays of one task."),
    "max_tool_calling_iterations": replaced(
        "play is the agent. rollfit's option max_calls limits its calls."
    ),
    "generation_kwargs vllm_structured_outputs_regex": refused(
        "It does not reach an agent's calls. Set the sampling with GRPOConfig's own fields, and "
        "the rest in play."
    ),
    "chat_template_kwargs": refused(
        "It does not reach an agent's calls. Give it to vLLM as --default-chat-template-kwargs, "
        "and to rollfit's gateway as chat_template_kwargs."
    ),
    "mask_truncated_completions": refused(
        "It looks only at a rollout's last token, and the ledger would not show it. Give rollfit "
        'batch={"cut_rollouts": "mask"} instead.'
    ),
    "log_multimodal": unused("TRL's tables have no images. `rollfit view` shows them."),
    "remove_unused_columns": refused(
        "play needs the dataset's columns. Set remove_unused_columns=False."
    ),
    """
    vllm_model_impl vllm_enable_sleep_mode vllm_gpu_memory_utilization vllm_max_model_length
    vllm_tensor_parallel_size cache_implementation use_transformers_paged ds3_gather_for_generation
    use_transformers_continuous_batching transformers_continuous_batching_config
    """: unused("It is for generating in the trainer's process, and agents call a server."),
    """
    use_vllm vllm_mode vllm_server_base_url vllm_server_host vllm_server_port
    generation_batch_size steps_per_generation num_iterations
    reward_weights multi_objective_aggregation scale_rewards loss_type importance_sampling_level
    beta top_entropy_quantile off_policy_mask_threshold vllm_importance_sampling_correction
    vllm_importance_sampling_mode vllm_importance_sampling_clip_max vllm_importance_sampling_cap
    vllm_importance_sampling_clip_min
    """: HONOURED,
    # The model, the loss's constants, and the logs.
    """
    model_init_kwargs trust_remote_code router_aux_loss_coef disable_dropout cast_lm_head_to_fp32
    shuffle_dataset pad_to_multiple_of vllm_server_timeout vllm_group_port learning_rate
    epsilon epsilon_high delta sapo_temperature_neg sapo_temperature_pos use_bias_correction_kl
    vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg
    sync_ref_model ref_model_mixup_alpha ref_model_sync_steps entropy_coef use_adaptive_entropy
    entropy_coef_min entropy_coef_max entropy_coef_delta entropy_target log_completions
    num_completions_to_print log_unique_prompts log_completions_hub_repo
    """: UNRELATED,
}

SETTINGS = under("", _SETTINGS)
