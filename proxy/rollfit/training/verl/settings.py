"""What becomes of each of verl's settings. refusals.py has what depends on their values."""

from rollfit.training.plugin.findings import (
    HONOURED,
    UNRELATED,
    refused,
    replaced,
    translated,
    under,
    unused,
)

_PINNED = translated("Pinned on every call of the agent's.")
_LENGTHS = translated(
    "A conversation may grow to the two lengths together, and a reply to the response's."
)
_GROUP = translated("A group is this many plays of one task.")
_TEMPLATE = translated("Passed on to the servers, and the gateways render prompts as those do.")
_AGENT = replaced("play is the agent, and brings its own tools.")
_REWARD = translated("It scores each play that returns no reward. A reward from play comes first.")
_OVERLONG = translated(
    "With the reward manager dapo, the penalty is taken from every training reward, play's too."
)
_NOT_READ = unused("verl's main_ppo does not read it either.")
_MEDIA = refused(
    "Rows hold no video or audio, so the trainer would not see what the model saw. If your data "
    "has none, leave it out."
)

_ROLLOUT = {
    "temperature top_p top_k val_kwargs.temperature val_kwargs.top_p val_kwargs.top_k": _PINNED,
    "prompt_length response_length": _LENGTHS,
    "n val_kwargs.n": _GROUP,
    "mode": unused("verl has only one mode left."),
    "name max_model_len calculate_log_probs logprobs_mode seed dtype quantization": HONOURED,
    "engine_kwargs mtp qat quantization_config_file limit_images": HONOURED,
    "skip_tokenizer_init": unused("The servers need their tokenizer to read chats."),
    "agent.num_workers agent.agent_loop_manager_class": HONOURED,
    "agent.default_agent_loop agent.agent_loop_config_path custom": _AGENT,
    "multi_turn.enable multi_turn.tool_config_path multi_turn.function_tool_path": _AGENT,
    "multi_turn.max_assistant_turns multi_turn.max_user_turns": translated(
        "They become the option max_calls, past which the agent's calls get a 400."
    ),
    "multi_turn.max_parallel_calls multi_turn.max_tool_response_length": _AGENT,
    "multi_turn.tool_response_truncate_side": _AGENT,
    "multi_turn.format": replaced("The server's tool parser reads the agent's tool calls."),
    "trace.backend trace.token2text trace.max_samples_per_step_per_worker": replaced(
        "It traces verl's own agent loops. `rollfit view` shows play's rollouts."
    ),
    "router_config_path": unused("The gateways choose the server of each call."),
    "do_sample val_kwargs.do_sample repetition_penalty over_sample_rate": _NOT_READ,
    "multi_turn.use_inference_chat_template multi_turn.tokenization_sanity_check_mode": _NOT_READ,
    "multi_turn.num_repeat_rollouts agent.custom_async_server": _NOT_READ,
    "ignore_eos": refused("An agent's replies end at the end token. Set it to false."),
    "full_determinism": refused(
        "Plays reach the servers in any order, so a run cannot be repeated. Set it to false."
    ),
    "enable_rollout_routing_replay": translated(
        "The gateways record the routed experts, and each row has its own."
    ),
    "disaggregation.enabled": refused(
        "A call over HTTP would reach only the prefill server. Set it to false."
    ),
    # Where the servers run, how fast, and how they get their weights.
    """
    nnodes n_gpus_per_node gpu_memory_utilization standalone_gpu_memory_utilization
    enforce_eager cudagraph_capture_sizes free_cache_engine enable_sleep_mode multi_stage_wake_up
    tensor_model_parallel_size data_parallel_size expert_parallel_size moe_tensor_parallel_size
    pipeline_model_parallel_size max_num_batched_tokens max_num_seqs enable_chunked_prefill
    enable_prefix_caching scheduling_policy load_format layered_summon layer_name_map
    checkpoint_engine checkpoint_manager_class disaggregation server sglang_engine_mode
    log_prob_micro_batch_size log_prob_micro_batch_size_per_gpu log_prob_use_dynamic_bsz
    log_prob_max_token_len_per_gpu disable_log_stats moe_load_balance_metrics_interval profiler
    prometheus trace.project_name trace.experiment_name
    """: UNRELATED,
}

_MODEL = {
    "path lora lora_rank lora_adapter_path mtp": HONOURED,
    "custom_chat_template tokenizer_path trust_remote_code": _TEMPLATE,
}

_ACTOR = {
    "loss_agg_mode policy_loss ppo_mini_batch_size use_dynamic_bsz use_kl_loss": HONOURED,
}

_DATA = {
    "max_prompt_length max_response_length": _LENGTHS,
    "prompt_key": translated('play gets this column as task["prompt"].'),
    "apply_chat_template_kwargs": _TEMPLATE,
    "train_batch_size gen_batch_size val_batch_size filter_overlong_prompts custom_cls": HONOURED,
    "image_patch_size": HONOURED,
    "tool_config_path function_tool_path": _AGENT,
    "image_key": translated('play gets these images in task["prompt"], as data URLs.'),
    "mm_processor_kwargs": translated("The servers and the trainer both process images with them."),
    "video_key audio_key": _MEDIA,
    "truncation reward_fn_key tokenizer return_multi_modal_inputs": _NOT_READ,
    "return_raw_input_ids return_raw_chat return_full_prompt": _NOT_READ,
    """
    train_files val_files train_max_samples val_max_samples cache_dir use_shm shuffle seed
    validation_shuffle dataloader_num_workers filter_overlong_prompts_workers trust_remote_code
    """: UNRELATED,
}

_ALGORITHM = {
    "adv_estimator norm_adv_by_std_in_grpo gamma lam rollout_correction": HONOURED,
    "use_kl_in_reward kl_penalty kl_ctrl": HONOURED,
    "filter_groups.enable filter_groups.metric filter_groups.max_inflight_gen_batches": HONOURED,
    "filter_groups.max_num_gen_batches": _NOT_READ,
    "use_pf_ppo": refused(
        "verl would resample the advantages, and not their rows. Set it to false."
    ),
    "pf_ppo": unused("Only use_pf_ppo reads it."),
    "gdpo_reward_keys gdpo_reward_weights": unused("Only the estimator gdpo reads it."),
}

_REWARDS = {
    "custom_reward_function reward_manager reward_kwargs sandbox_fusion": _REWARD,
    "reward_model": _REWARD,
    "reward_kwargs.overlong_buffer_cfg reward_kwargs.max_resp_len": _OVERLONG,
    "num_workers": UNRELATED,
}

_TRAINER = {
    "use_v1 v1 critic_warmup val_only log_val_generations": HONOURED,
    "v1.sampler.sampler_kwargs": unused("The plug-in's sampler takes no arguments."),
    "rollout_data_dir validation_data_dir": HONOURED,
    "project_name experiment_name": translated("They name the run in the gateways' stores."),
}

_SECTIONS = {
    "distillation critic.enable": HONOURED,
    # The names that the reward's settings had before they moved into `reward`.
    "custom_reward_function reward_model sandbox_fusion": _REWARD,
    "reward_model.reward_kwargs.overlong_buffer_cfg": _OVERLONG,
    "reward_model.reward_kwargs.max_resp_len": _OVERLONG,
    "skip.rollout_tq.enable": refused("Replayed rows would have no ledger. Set it to false."),
    "skip.rollout skip.async_rollout": _NOT_READ,
    # Of these, only the settings that are named above bear on rollouts or rewards.
    """
    actor_rollout_ref.model actor_rollout_ref.actor actor_rollout_ref.ref critic trainer skip
    actor_rollout_ref.hybrid_engine actor_rollout_ref.nccl_timeout model_engine transfer_queue
    global_profiler ray_kwargs rollfit
    """: UNRELATED,
}

SETTINGS = {
    **under("actor_rollout_ref.rollout", _ROLLOUT),
    **under("actor_rollout_ref.model", _MODEL),
    **under("actor_rollout_ref.actor", _ACTOR),
    **under("data", _DATA),
    **under("algorithm", _ALGORITHM),
    **under("reward", _REWARDS),
    **under("trainer", _TRAINER),
    **under("", _SECTIONS),
}
