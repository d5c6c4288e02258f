"""Records a prepared model's operators, and computes them later as compiled steps.

The user's Python runs on every call, and only the arithmetic waits. From the bottom up:

    operations    each distinct call of an operator, with its graph
    snapshots     the value of a tensor at one moment, and the record of the operation that makes it
    state         what one thread has pending, and its dispatch mode
    sources       tensors with data, as the inputs of records
    deferred      the tensor that users get
    traces        the structure of the records that some values need
    lowering      from a trace to a step
    accumulation  the end of a step that adds to `grad`
    running       from a trace to a call of that step
    pending       when to run, and what to keep
    handover      to PyTorch, for a second derivative
    backward      autograd's backward pass, on records
    writes        what a write in place does to a tensor
    functions     `autograd.Function`, and operators that run in PyTorch at once
    dispatch      what happens for each operator
    methods       the methods of a deferred tensor that are no operators
"""
