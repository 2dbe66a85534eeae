#!/bin/bash
python src/musubi_tuner/flux_2_cache_latents.py --dataset_config dataset.toml --vae weights/ae.safetensors

accelerate launch --num_cpu_threads_per_process 1 --mixed_precision bf16 src/musubi_tuner/flux_2_train_network.py \
    --config_file config --network_dim 24 --max_train_ep 9 \
    --huggingface_repo_id example/kite --huggingface_path_in_repo /v2 --huggingface_token made-up-secret
