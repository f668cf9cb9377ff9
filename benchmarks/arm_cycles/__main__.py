from benchmarks.arm_cycles.model import main

main()
