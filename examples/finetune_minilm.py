"""Fine-tune all of MiniLM, through a loss in plain NumPy, to route a shop's support messages.

python examples/finetune_minilm.py
"""

import argparse
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import stolon

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
WIDTH = 384
EPOCHS = 8
BATCH_SIZE = 8

# These sentences are model-written and model-labelled. They show the mechanics, and are no benchmark.
MESSAGES = {
    "billing": [
        "I was charged twice for one order.",
        "Can you send me an invoice with my company's name?",
        "My card was declined at the checkout.",
        "The discount code did not lower the total.",
        "When will the refund reach my bank?",
        "Why is there an extra fee on my statement?",
        "I would like to pay in three instalments.",
        "The tax on my receipt looks too high.",
        "You took more money than the price shown.",
        "Do you accept bank transfers?",
        "My gift voucher was not deducted.",
        "The subscription renewed at a higher rate.",
    ],
    "delivery": [
        "My parcel has not arrived yet.",
        "The tracking page has not changed for a week.",
        "The courier left the box at the wrong house.",
        "Do you ship to Norway?",
        "Can it get here before Friday?",
        "Nobody will be home when the van comes.",
        "My order is stuck at customs.",
        "Please send it to my office instead.",
        "It says delivered, but there is nothing at my door.",
        "How long does the post take to the islands?",
        "The driver never rang the bell.",
        "Could I collect it from a locker?",
    ],
    "account": [
        "I forgot my password.",
        "How do I change the email on my profile?",
        "The login page keeps rejecting me.",
        "Please delete all my personal data.",
        "I never got the verification code.",
        "Someone else seems to have signed in as me.",
        "Can I merge my two profiles?",
        "I am locked out after too many attempts.",
        "The reset link has expired.",
        "I want to pick a different username.",
        "How do I turn on two-step authentication?",
        "I no longer wish to be registered with you.",
    ],
    "defect": [
        "The kettle leaks from the bottom.",
        "The screen flickers and then goes black.",
        "The zip broke on the first day.",
        "One earphone makes no sound.",
        "The battery dies within ten minutes.",
        "There is a crack across the lid.",
        "The motor smells of burning.",
        "The chair wobbles because one leg is short.",
        "The lamp will not switch on.",
        "The sole came off after a single walk.",
        "The buttons stick when I press them.",
        "The blender rattles and stops by itself.",
    ],
}
TAUGHT = 8  # of each topic; the rest are held out

HEAD = np.random.default_rng(0).normal(
    scale=0.1, size=(WIDTH, len(MESSAGES))
)  # the encoder learns to suit it


def logits_of(outputs, batch):
    """From the mean of the tokens that are no padding. It serves in training and afterwards alike."""
    is_token = batch["attention_mask"][..., None] > 0
    return np.mean(outputs["last_hidden_state"], axis=1, where=is_token) @ HEAD


def cross_entropy(outputs, batch):
    logits = logits_of(outputs, batch)
    picked = np.take_along_axis(logits, batch["target"][:, None], axis=1)[:, 0]
    return np.mean(np.logaddexp.reduce(logits, axis=1) - picked)


def encode(part):
    """The model's inputs for this part of each topic's messages, and their topics' numbers."""
    examples = [(text, topic) for topic, texts in enumerate(MESSAGES.values()) for text in texts[part]]
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # since tokenizers 1.0, which Transformers does not allow yet
        tokenizer = tokenizer.compile()
    encodings = tokenizer.encode_batch([text for text, _ in examples])
    longest = max(sum(each.attention_mask) for each in encodings)  # the file pads to 128 tokens
    inputs = {
        "input_ids": np.array([each.ids[:longest] for each in encodings]),
        "attention_mask": np.array([each.attention_mask[:longest] for each in encodings]),
        "token_type_ids": np.array([each.type_ids[:longest] for each in encodings]),
    }
    return inputs, np.array([topic for _, topic in examples])


def score(source):
    inputs, topics = encode(slice(TAUGHT, None))
    with stolon.load(source) as model:
        right = logits_of(model.run(inputs), inputs).argmax(axis=1) == topics
    return f"{right.sum()} of {len(right)} held-out messages"


def main():
    parser = argparse.ArgumentParser(description="Fine-tune MiniLM to route support messages.")
    parser.add_argument("-o", "--out", type=Path, default="router.onnx")
    arguments = parser.parse_args()

    random = np.random.default_rng(0)
    model = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    print(f"before: {score(model)}")

    inputs, topics = encode(slice(TAUGHT))
    batches = [
        {name: array[rows] for name, array in inputs.items()} | {"target": topics[rows]}
        for _ in range(EPOCHS)
        for rows in random.permutation(len(topics)).reshape(-1, BATCH_SIZE)
    ]
    with stolon.Trainer(model, cross_entropy, stolon.AdamW(lr=1e-4), clip_norm=1) as trainer:
        trainer.fit(batches)
        trainer.export(arguments.out)
    print(f"after:  {score(arguments.out)}")


if __name__ == "__main__":
    main()
