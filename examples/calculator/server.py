"""An MCP server with one tool, a calculator. It serves stdio, or HTTP with `--http PORT`."""

import argparse
import ast
import math
import operator
from decimal import Context, Decimal
from fractions import Fraction

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

MAX_CHARACTERS = 500
MAX_DIGITS = 300  # of any numerator or denominator along the way
ROUNDED_DIGITS = 12  # for results such as 1/3, whose decimals never end

server = MCPServer("calculator", log_level="ERROR")


@server.tool(description="Do arithmetic.", structured_output=False)
async def calculator(expression: str) -> str:
    if len(expression) > MAX_CHARACTERS:
        raise ToolError(f"the expression is over {MAX_CHARACTERS} characters")
    source = " ".join(expression.split()).replace("^", "**")
    try:
        return show(value_of(ast.parse(source, mode="eval").body, source))
    except ZeroDivisionError:
        raise ToolError("division by zero") from None
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ToolError("use only numbers, + - * / // % ** and parentheses") from None
    except ArithmeticError:
        raise ToolError(f"a number has over {MAX_DIGITS} digits") from None


def power(base: Fraction, exponent: Fraction) -> Fraction:
    # Judged beforehand, as computing 9**9**9 would take hours.
    if abs(exponent) * math.log10(max(abs(base.numerator), base.denominator)) > MAX_DIGITS:
        raise OverflowError
    if exponent.denominator == 1:
        return base**exponent.numerator
    if base < 0:
        raise ToolError("a negative number has no fractional power")
    return Fraction(f"{float(base) ** float(exponent):.{ROUNDED_DIGITS}g}")


OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: power,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


def value_of(node: ast.expr, source: str) -> Fraction:
    match node:
        case ast.Constant(number) if type(number) is int:
            value = Fraction(number)
        case ast.Constant(float()):
            # From the text, because the float has already lost 0.1.
            written = Decimal(source[node.col_offset : node.end_col_offset])
            if abs(written.adjusted()) > MAX_DIGITS:
                raise OverflowError
            value = Fraction(written)
        case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
            value = OPERATORS[type(op)](value_of(operand, source))
        case ast.BinOp(left, op, right) if type(op) in OPERATORS:
            value = Fraction(OPERATORS[type(op)](value_of(left, source), value_of(right, source)))
        case _:
            raise ValueError
    if max(abs(value.numerator), value.denominator) >= 10**MAX_DIGITS:
        raise OverflowError
    return value


def show(value: Fraction) -> str:
    ends = 10 ** value.denominator.bit_length() % value.denominator == 0
    whole_digits = len(str(abs(int(value)))) if abs(value) >= 1 else 0
    context = Context(prec=5 * MAX_DIGITS if ends else max(ROUNDED_DIGITS, whole_digits + 2))
    return f"{context.divide(value.numerator, value.denominator).normalize(context):f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--http", type=int, metavar="PORT", help="serve 127.0.0.1:PORT/mcp")
    if (port := parser.parse_args().http) is None:
        server.run()
    else:
        server.run("streamable-http", host="127.0.0.1", port=port)
