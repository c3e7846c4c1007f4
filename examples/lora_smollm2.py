"""Teach four-bit SmolLM2 to answer in JSON, with LoRA. The README shows how to make its folder.

python examples/lora_smollm2.py smollm2 smollm2-json
"""

import json
import random
import sys

import stolon

# These sentences are model-written and model-labelled. They show the mechanics, and are no benchmark.
NAMES = """Ada Boris Chen Dara Emil Farah Gus Hana Ivan Lena Mira Otto Priya Rosa Sam Tom Uma Vera Will Yara
Zoe Anna Ben Carl Dina Eva Fred Greta Hugo Iris Jack Kim Leo Maria Nina Omar Paul Ruth Sara Tina"""
CITIES = """Paris Tokyo Cairo Lima Rome Oslo Havana Dublin Vienna Berlin Seoul Madrid Athens Boston Delhi
Prague Sydney Denver Lagos Moscow Geneva Naples Dallas Munich Quito Riga Perth London Lisbon Toronto Warsaw"""
SENTENCES = ["{name} is {age} and lives in {city}.", "In {city} I met {name}, who is {age} years old."]


def chats(count, names, cities):
    pick = random.Random(count)
    for _ in range(count):
        person = {"name": pick.choice(names), "age": pick.randint(18, 90), "city": pick.choice(cities)}
        question, answer = pick.choice(SENTENCES).format_map(person), json.dumps(person)
        yield [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def show(folder):
    with stolon.LanguageModel(folder) as model:
        replies = [model.generate(each[:1], max_new_tokens=32, temperature=0).text for each in held_out]
    right = sum(reply == each[1]["content"] for reply, each in zip(replies, held_out, strict=True))
    print(f"{folder}: {right} of {len(held_out)} held-out replies are right. The first: {replies[0]!r}")


taught = list(chats(192, NAMES.split()[:-6], CITIES.split()[:-6]))
held_out = list(chats(8, NAMES.split()[-6:], CITIES.split()[-6:]))

if __name__ == "__main__":
    source, tuned = sys.argv[1:]
    show(source)
    lora = stolon.LoRA(targets=["*_proj*"], rank=8, alpha=16)
    with stolon.Trainer(source, optimizer=stolon.AdamW(lr=5e-4), lora=lora, clip_norm=1) as trainer:
        batches = [trainer.encode(taught[start : start + 4]) for start in range(0, len(taught), 4)]
        trainer.fit(batches, validation=[trainer.encode(held_out)])
        trainer.export(tuned)
    show(tuned)
