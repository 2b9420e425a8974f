"""Edge circuits of GPT-2 beside EAP-IG's published figures on greater-than."""

import circuits
from benchmarks.timing import data, machine


def greater_than_task():
    """The 1,000 pairs of the EAP-IG repository."""
    return circuits.Task.read(data("circuit_tasks/eap_ig/greater_than_data.csv"), name="greater_than")


def main():
    print(machine())
    model, task = circuits.load("gpt2"), greater_than_task()
    whole = circuits.evaluate(model, task, "edges", metric="prob_diff")
    print(f"greater-than, full model: {whole.mean:.3f} (published .814)")
    for label, steps, published in ("EAP", 1, 0.656), ("EAP-IG", 5, 0.745):
        scores = circuits.attribute(model, task, "edges", steps=steps, metric="prob_diff")
        circuit = scores.circuit(200, selection="top")
        found = circuits.evaluate(model, task, circuit, metric="prob_diff")
        print(
            f"  {label}, top 200 ({len(circuit)} pruned): "
            f"{found.mean:.3f} ({found.low:.3f} to {found.high:.3f}), published {published}"
        )
        print(f"    AUC against the reference circuit {circuits.roc(scores, 'greater_than').auc:.3f}", flush=True)


if __name__ == "__main__":
    main()
