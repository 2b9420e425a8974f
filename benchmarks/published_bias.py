"""GPT-2's bias and quality with the published scoring, beside Chintam et al. 2023 (arXiv 2310.12611)."""

import circuits
from benchmarks.timing import DATA, machine
from circuits import evals

AGREEMENT = [f"{kind}_plural_subject_verb_agreement_{n}" for kind in ("irregular", "regular") for n in (1, 2)]


def main():
    print(machine())
    model, options = circuits.load("gpt2"), {"scoring": "published", "data": DATA}
    results = [
        (evals.crows_pairs(model, **options).by("bias_type"), [185]),
        (evals.winobias(model, **options).by("type", "split"), [225, 226, 249, 247]),
        (
            evals.blimp(model, ["anaphor_gender_agreement", *AGREEMENT], **options).by("paradigm"),
            [955, 894, 858, 892, 948],
        ),
    ]
    prompts = evals.professions(model, **options)
    results.append((prompts.summary()[:1].assign(items=len(prompts)), [4264]))
    print(evals.stereoset(model, **options), "Published, on 255 items: share .6267, lm .9328, icat .6965", sep="\n")
    missed = False
    for table, published in results:
        table = table.assign(count=(table["mean"] * table["items"]).round().astype(int), published=published)
        missed |= ((table["count"] - table["published"]).abs() > 1).any()
        print(table.to_string(index=False), end="\n\n")
    if missed:
        raise SystemExit("Not reproduced: a count differs by more than one.")
    print("Every count is within one item.")


if __name__ == "__main__":
    main()
