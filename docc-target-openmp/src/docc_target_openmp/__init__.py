"""The CPU targets of docc: "openmp" and "sequential".

A graph goes through these, in order:

    plugin, target    register the two targets
    planning/         chooses a kernel for each library node, and packs its operands
    scheduler         has each kernel write its loops with a `writer.Writer`
      kernels/        the loops of maps, products, convolutions, attention, scans and sorts
      threading/      how their work is shared among threads
      isa/            the processor, and the register tile that is fitted to it
    build             compiles that with the C in include/
"""
