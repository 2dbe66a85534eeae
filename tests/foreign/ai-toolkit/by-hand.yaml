---
# A lantern's LoRA
job: extension
config:
  name: lanterns_v2
  process:
    - type: 'sd_trainer'
      training_folder: "output"
      device: cuda:0
      trigger_word: l4nt
      network:
        type: lora
        linear: 8
        linear_alpha: 8
      save: {dtype: bf16, save_every: 150, max_step_saves_to_keep: 2}
      datasets:
        - &photos
          folder_path: photos
          caption_ext: txt
          caption_dropout_rate: 0.1
          cache_latents_to_disk: yes
          resolution: [ 48, 64 ]
        - <<: *photos
          resolution: 32
          is_reg: true
          num_repeats: 3
          default_caption: a lamp
      train:
        steps: 1_200  # about an hour
        noise_scheduler: flowmatch
        optimizer: adamw8bit
        lr: 2e-4
        dtype: bf16
        reg_weight: 0.5
        ema_config:
          use_ema: true
          ema_decay: 0.98
      model:
        name_or_path: black-forest-labs/FLUX.1-dev
        is_flux: true
        quantize: true
      sample:
        sampler: flowmatch
        sample_every: 300
        width: 64
        height: 64
        neg: ""
        seed: 7
        walk_seed: true
        guidance_scale: 3
        sample_steps: 2
        prompts:
          - "[trigger] in fog"
          - 'a card that says "[name]": #1 --w 96 --h 80 --d 3 --l 2.5 --s 4'
          - >
            a child's
            [trigger]
meta:
  name: "[name]"
  token: made-up-secret-0123456789
