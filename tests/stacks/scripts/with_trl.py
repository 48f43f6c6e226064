"""TRL's `sft` or `dpo` with LoRA, with or without `checkpointing`. The fault: another `lora_alpha`, or `beta`."""

import random

import datasets
import peft
import tokenizers
import transformers
import trl
from common import FAULT, ROWS, STEPS, VOCABULARY, WORDS, finish, llama, trainer_arguments

words = ["<pad>", "<end>", *(f"w{number}" for number in range(VOCABULARY - 2))]
backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(words, range(VOCABULARY))), "<pad>"))
backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<end>")
dice = random.Random(0)
sentences = lambda: [" ".join(dice.choices(words[2:], k=dice.randint(3, 8))) + " " for _ in range(STEPS * ROWS)]

options = trainer_arguments() | {"use_cpu": True, "bf16": False, "gradient_checkpointing": "checkpointing" in WORDS}
if "checkpointing" in WORDS:
    options |= {"per_device_train_batch_size": ROWS // 2, "gradient_accumulation_steps": 2}
if "sft" in WORDS:
    kind, arguments, columns = trl.SFTTrainer, trl.SFTConfig(**options), ["prompt", "completion"]
else:
    arguments = trl.DPOConfig(beta=0.101 if FAULT else 0.1, **options)
    kind, columns = trl.DPOTrainer, ["prompt", "chosen", "rejected"]
alpha = 9 if FAULT and "sft" in WORDS else 8
trainer = kind(
    llama(),
    args=arguments,
    train_dataset=datasets.Dataset.from_dict({column: sentences() for column in columns}),
    processing_class=tokenizer,
    peft_config=peft.LoraConfig(r=4, lora_alpha=alpha, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"),
)
trainer.train()
finish(trainer.model)
