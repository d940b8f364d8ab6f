#!/usr/bin/env python3
"""growth.py SMALL LARGE OPERATOR [ARG...]

Runs the site workload at two sizes. Exits 1 if CPU or peak memory for each Site is over 20% more at the larger.
"""
import sys

from compare import measure


def per_site(count, command):
    rows = measure(count, command)
    cpu, memory = sum(row["cpu_s"] for row in rows.values()), max(row["peak_rss_mib"] for row in rows.values())
    print(f"{count:6} Sites: CPU {cpu:.2f} s, {cpu / count * 1000:.2f} ms each; peak memory {memory} MiB, "
          f"{memory / count * 1024:.1f} KiB each; {rows['start']['peak_rss_mib']} MiB with none")
    print("       CPU s / wall s:", *(f"{phase} {row['cpu_s']}/{row['busy_s']}" for phase, row in rows.items()), flush=True)
    return cpu / count, memory / count


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    small, large = (per_site(int(count), sys.argv[3:]) for count in sys.argv[1:3])
    sys.exit(any(after > before * 1.2 for before, after in zip(small, large)))
