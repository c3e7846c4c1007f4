"""A carrier is an empty tensor of the shape `[0, *shape]`, for a stage that needs only a tensor's shape.

Sizes that arrive as a shape stay symbols for the compiler. As a tensor's elements they would be data.
"""

import onnx

from stolon.core.dtypes import F32

DTYPE = F32
DOMAIN = "stolon.carriers"

# Functions bring their own opset, so these serve whichever one the model has.
_FUNCTIONS = (
    """Pack (tensor) => (carrier) {
        none = Constant <value_ints = [0]> ()
        shape = Shape (tensor)
        sizes = Concat <axis = 0> (none, shape)
        carrier = ConstantOfShape (sizes)
    }""",
    """Unpack (carrier) => (zeros) {
        shape = Shape <start = 1> (carrier)
        zeros = ConstantOfShape (shape)
    }""",
)


def pack(tensor: str, carrier: str) -> onnx.NodeProto:
    return onnx.helper.make_node("Pack", [tensor], [carrier], domain=DOMAIN)


def unpack(carrier: str, tensor: str) -> onnx.NodeProto:
    """Makes a stand-in of the tensor's shape. Nothing reads its elements, so it is never computed."""
    return onnx.helper.make_node("Unpack", [carrier], [tensor], domain=DOMAIN)


def define_in(model: onnx.ModelProto) -> None:
    header = f'<domain: "{DOMAIN}", opset_import: ["": 15]>'
    model.functions.extend(onnx.parser.parse_function(header + text) for text in _FUNCTIONS)
    model.opset_import.add(domain=DOMAIN, version=1)
