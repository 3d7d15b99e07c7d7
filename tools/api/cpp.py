"""The declarations of the public headers, as clang reads them."""

from __future__ import annotations

import json
import subprocess
from pathlib import Path
from typing import Any, Dict, Iterator

Node = Dict[str, Any]

_FUNCTIONS = ("FunctionDecl", "CXXMethodDecl", "CXXConstructorDecl", "CXXConversionDecl")


def _clang(text: bytes, *options: str) -> bytes:
    command = ["clang++", "-std=c++17", "-w", "-x", "c++", *options, "-"]
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, check=True).stdout


def _children(node: Node, *kinds: str) -> list[Node]:
    return [child for child in node.get("inner", []) if child.get("kind", "").endswith(kinds)]


class Headers:
    """Every header in `include`/fatops."""

    def __init__(self, include: Path) -> None:
        includes = "".join(f'#include "fatops/{path.name}"\n' for path in sorted(include.glob("fatops/*.h")))
        # Preprocessing first makes every location an offset into this one text.
        self._text = _clang(includes.encode(), f"-I{include}", "-E", "-P", "-C")
        options = ["-fsyntax-only", "-Xclang", "-ast-dump=json", "-Xclang", "-ast-dump-filter=fatops"]
        dump = _clang(self._text, *options).decode()
        nodes = json.loads("[" + dump.replace("\n}\n{", "},{") + "]")
        namespaces = [node for node in nodes if node["kind"] == "NamespaceDecl"]
        self._declarations = [node for namespace in namespaces for node in _children(namespace, "Decl")]
        # Each C typedef only repeats its struct's or enum's name.
        self._c_declarations = [node for node in nodes if node["kind"] not in ("NamespaceDecl", "TypedefDecl")]
        # The comment of an opaque struct is on its typedef.
        self._commented_in_c = {node["name"] for node in nodes if _children(node, "FullComment")}

    def lines(self) -> list[str]:
        in_c = [f"c {line[len('::') :]}" for node in self._c_declarations for line in self._describe(node, "")]
        return in_c + [f"c++ {line}" for node in self._declarations for line in self._describe(node, "fatops")]

    def undocumented(self) -> list[str]:
        return [node["name"] for node in self._c_declarations if node["name"] not in self._commented_in_c] + [
            node["name"]
            for node in self._declarations
            if node["kind"] != "NamespaceDecl" and "name" in node and not _children(node, "FullComment")
        ]

    def _initializer(self, node: Node) -> str:
        for value in _children(node, "Expr", "Literal", "Operator", "Cleanups"):
            begin, end = value["range"]["begin"], value["range"]["end"]
            text = self._text[begin["offset"] : end["offset"] + end["tokLen"]].decode()
            return " = " + " ".join(text.lstrip("= ").split())
        return ""

    def _describe(self, node: Node, scope: str) -> Iterator[str]:
        kind, name = node["kind"], f"{scope}::{node.get('name')}"
        if node.get("isImplicit") or node.get("name") in (None, "detail"):
            return
        if kind in _FUNCTIONS:
            yield self._function(node, name)
        elif kind == "FunctionTemplateDecl":
            yield self._function(_children(node, *_FUNCTIONS)[0], name) + " [template]"
        elif kind == "ClassTemplateDecl":
            yield from self._describe(_children(node, "CXXRecordDecl")[0], scope)
        elif kind == "CXXRecordDecl":
            yield from self._record(node, name)
        elif kind == "EnumDecl":
            yield from self._enumeration(node, name)
        elif kind == "NamespaceDecl":
            for child in _children(node, "Decl"):
                yield from self._describe(child, name)
        else:
            yield f"{name}: {node['type']['qualType']}{self._initializer(node)}"

    def _function(self, node: Node, name: str) -> str:
        written = node["type"]["qualType"]
        parameters = [item["type"]["qualType"] + self._initializer(item) for item in _children(node, "ParmVarDecl")]
        result = "" if node["kind"] == "CXXConstructorDecl" else f" -> {written.partition('(')[0].strip()}"
        exported = " [exported]" if _children(node, "VisibilityAttr") else ""
        return f"{name}({', '.join(parameters)}){written.rpartition(')')[2]}{result}{exported}"

    def _record(self, node: Node, name: str) -> Iterator[str]:
        """A field's position is recorded, because callers initialise structs in order."""
        yield name + "".join(f" : {base['type']['qualType']}" for base in node.get("bases", []))
        public, position = node["tagUsed"] != "class", 0
        for member in _children(node, "Decl"):
            if member["kind"] == "AccessSpecDecl":
                public = member["access"] == "public"
            elif public and member["kind"] == "FieldDecl":
                yield f"{next(self._describe(member, name))} [field {position}]"
                position += 1
            elif public:
                yield from self._describe(member, name)

    def _enumeration(self, node: Node, name: str) -> Iterator[str]:
        yield f"{name}: enum of {node.get('fixedUnderlyingType', {}).get('qualType', 'int')}"
        value = -1
        for constant in _children(node, "EnumConstantDecl"):
            given = _children(constant, "Expr")
            while given and "value" not in given[0]:
                given = _children(given[0], "Expr")
            value = int(given[0]["value"]) if given else value + 1
            yield f"{name}::{constant['name']} = {value}"
