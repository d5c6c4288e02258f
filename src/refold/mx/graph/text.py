"""A net as text for people, in the layout of MXNet's `debug_str`."""

from refold.mx.graph.nodes import Net, Output, SymbolNode


def describe(net: Net) -> str:
    lines = ["Symbol Outputs:"]
    lines += [f"\toutput[{n}]={node.name}({port})" for n, (node, port) in enumerate(net.heads)]
    for node in net.nodes:
        if node.op is None:
            lines.append(f"Variable:{node.name}")
            continue
        lines += ["-" * 20, f"Op:{node.op.name}, Name={node.name}", "Inputs:"]
        lines += [f"\targ[{n}]={_input(node, source)}" for n, source in enumerate(node.inputs)]
        if node.attrs:
            lines += ["Attrs:", *[f"\t{key}={text}" for key, text in sorted(node.attrs.items())]]
    return "\n".join(lines) + "\n"


def _input(reader: SymbolNode, source: Output) -> str:
    version = "" if source.node.op else f" version={int(source in reader.states)}"
    return f"{source.node.name}({source.port}){version}"
