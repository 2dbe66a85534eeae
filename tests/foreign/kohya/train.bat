@echo off
rem It's for cmd.
set MODELS=E:\ai\models
accelerate launch --num_processes 2 --mixed_precision bf16 sd-scripts\flux_train_network.py ^
  --pretrained_model_name_or_path "%MODELS%\flux1-dev.safetensors" --ae %MODELS%\ae.sft ^
  --train_data_dir "E:\my photos\" --resolution 512,512 --network_module networks.lora_flux ^
  --network_args "train_blocks=double" --network_train_unet_only --fp8_base --blocks_to_swap=18 ^
  --optimizer_type Adafactor --timestep_sampling flux_shift --sigmoid_scale 1.2 --model_prediction_type raw ^
  --output_name "$(touch ran)" --max_train_epochs 2 && echo done > ran
