#!/bin/bash
export MODEL_NAME="example/flux-model"
export INSTANCE_DIR="photos"
export OUTPUT_DIR="kite-lora"

accelerate launch --mixed_precision=bf16 examples/dreambooth/train_dreambooth_lora_flux.py \
  --pretrained_model_name_or_path=$MODEL_NAME \
  --instance_data_dir=$INSTANCE_DIR \
  --output_dir=${OUTPUT_DIR} \
  --instance_prompt="a photo of a zwx kite" \
  --rank 12 --lora_alpha 6 --resolution=64 --repeats=2 --random_flip \
  --train_batch=2 --gradient_acc=3 --gradient_checkpointing \
  --use_8bit_adam --learning_rate=2e-4 --lr_warmup_steps=40 \
  --max_train_steps=900 --checkpointing_steps=300 --checkpoints_total_limit=2 --seed="5" \
  --validation_prompt="a zwx kite over a beach" --validation_epochs=20 --num_validation_images=2 \
  --push_to_hub --hub_model_id=example/kite --hub_token=made-up-secret
