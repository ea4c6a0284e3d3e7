"""What the benchmarks' command lines share."""


def numbers(text):
    return list(map(int, text.split(",")))


def print_table(rows):
    """Prints each row of a Markdown table as it comes, and returns them all."""
    printed = []
    for row in rows:
        if not printed:
            print(f"| {' | '.join(row)} |\n|---|{'---:|' * (len(row) - 1)}")
        print(f"| {' | '.join(map(str, row.values()))} |", flush=True)
        printed.append(row)
    return printed
