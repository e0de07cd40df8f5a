# All that examples/steering.py trains on. Paths are relative to its copy in the run's folder.
task: {name: pretrain, tokenizer: ./tokenizer, seq_len: 64}
sources:
  web: {paths: "web/*.jsonl", validation: 5%, exclude: ["web/1.jsonl:7"]}
  code: {paths: code.jsonl, text_field: content, fim_rate: 0.5, validation: 5%, max_passes: 2.5}
  chats: {paths: chats.jsonl, task: sft, validation: 10%}
phases:
  - {tokens: 3K, global_batch: 4, weights: {web: 70%, code: 30%}}
  - {tokens: 12K, global_batch: 10, weights: {web: 70%, code: 30%}}
  - {tokens: 8K, global_batch: 5, seq_len: 128, weights: {web: 40%, code: 20%, chats: 40%}}
