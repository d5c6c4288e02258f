"""Fine-tunes an MXNet checkpoint for new classes, inside a memory budget.

    python examples/finetune.py model/resnet-50 0 train.rec --classes 10 \\
        --cut flatten0_output --train-from stage4_unit1_bn1 --memory 600MiB --save tuned

It cuts the network at a named output, adds a new head, and freezes the layers before another name.
"""

import argparse
import logging

import refold
from refold import mx


def with_new_head(symbol, cut, classes):
    features = symbol.get_internals()[cut]
    scores = mx.sym.FullyConnected(features, num_hidden=classes, name="new_head")
    return mx.sym.SoftmaxOutput(scores, name="softmax")


def parameters_before(symbol, layer):
    """Arguments are listed in the order that the network uses them."""
    names = [name for name in symbol.list_arguments() if name != "data"]
    for position, name in enumerate(names):
        if name.startswith(layer):
            return names[:position]
    raise refold.Error(f"no parameter's name starts with {layer!r}")


def finetune(args):
    pretrained, arg_params, aux_params = mx.model.load_checkpoint(args.prefix, args.epoch)
    symbol = with_new_head(pretrained, args.cut, args.classes)
    module = mx.mod.Module(symbol, fixed_param_names=parameters_before(symbol, args.train_from))
    images = mx.io.ImageRecordIter(
        path_imgrec=args.records,
        data_shape=(3, args.size, args.size),
        batch_size=args.batch_size,
        resize=args.size,
        scale=args.scale,
        shuffle=True,
        rand_crop=True,
        rand_mirror=True,
    )

    # The budget covers the weights, the optimizer's state and all that a step works on.
    with refold.options(memory=args.memory):
        module.bind(images.provide_data, images.provide_label)
    module.init_params(mx.init.Xavier(), arg_params, aux_params, allow_missing=True)
    del arg_params, aux_params  # the module has its own copy

    module.fit(
        images,
        num_epoch=args.epochs,
        optimizer="sgd",
        optimizer_params={"learning_rate": args.learning_rate, "momentum": 0.9, "wd": 1e-4},
        batch_end_callback=mx.callback.Speedometer(args.batch_size),
        epoch_end_callback=mx.callback.do_checkpoint(args.save),
    )
    print(module.plan)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prefix", help="of PREFIX-symbol.json and PREFIX-EPOCH.params")
    parser.add_argument("epoch", type=int)
    parser.add_argument("records", help="a RecordIO file of labelled images")
    parser.add_argument("--classes", type=int, required=True)
    parser.add_argument("--cut", required=True, help="the output that the new head reads")
    parser.add_argument("--train-from", default="new_head", help="the first layer that learns")
    parser.add_argument("--memory", default="auto", help="a size such as 600MiB, or a mode")
    parser.add_argument("--save", default="tuned", help="the prefix of the new checkpoints")
    parser.add_argument("--size", type=int, default=224, help="of the images, in pixels")
    parser.add_argument("--scale", type=float, default=1, help="multiplies each pixel")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--learning-rate", type=float, default=0.01)
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    try:
        finetune(parser.parse_args())
    except refold.Error as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
